"""Confusion matrices (truth × prediction), and the IoUs that follow from them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]

LABEL_VALUES = 256


def confusion_matrix(
    truth: NDArray[np.uint8], predicted: NDArray[np.uint8], class_count: int
) -> Counts:
    """Pixels whose truth is no class, such as the ignore label, are left out."""
    pairs = truth.astype(np.uint16) * np.uint16(class_count) + predicted
    counts = np.bincount(pairs.ravel(), minlength=LABEL_VALUES * class_count)
    return counts[: class_count**2].reshape(class_count, class_count)


def class_iou(confusion: Counts) -> NDArray[np.float64]:
    """IoU in percent, over any leading axes. NaN for a class that is never the truth."""
    hits = np.diagonal(confusion, axis1=-2, axis2=-1)
    true, predicted = confusion.sum(-1), confusion.sum(-2)
    return np.where(true > 0, 100 * hits / np.maximum(true + predicted - hits, 1), np.nan)


def class_groups(old: Sequence[int], new: Sequence[int]) -> dict[str, list[int]]:
    """The ids that each mean IoU covers."""
    return {
        "miou": [0, *old, *new],
        "miou_instruments": [*old, *new],
        "miou_old": list(old),
        "miou_new": list(new),
    }


def iou_metrics(
    confusion: Counts, names: Sequence[str], old: Sequence[int], new: Sequence[int]
) -> dict[str, float]:
    """All, Old, New and per-class figures. A mean over no scored class is left out.

    `old` holds the ids of the base step's instruments, and `new` those added since.
    """
    iou = class_iou(confusion)
    groups = class_groups(old, new)
    seen = groups["miou"]
    groups |= {f"iou/{names[class_id]}": [class_id] for class_id in seen}
    metrics = {
        name: float(np.mean(scores))
        for name, ids in groups.items()
        if (scores := [iou[class_id] for class_id in ids if not np.isnan(iou[class_id])])
    }
    # Background IoU hides a collapse into background; the predicted shares show it.
    shares = 100 * confusion.sum(0) / max(confusion.sum(), 1)
    return metrics | {f"share/{names[class_id]}": float(shares[class_id]) for class_id in seen}
