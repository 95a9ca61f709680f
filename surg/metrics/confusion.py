"""Confusion matrices (truth × prediction), and the IoUs computed from them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]

LABEL_VALUES = 256  # label maps are uint8


def confusion_matrix(
    truth: NDArray[np.uint8], predicted: NDArray[np.uint8], class_count: int
) -> Counts:
    """Count the pixels of each pair of true and predicted class.

    Pixels whose true label is not a class, such as the ignore label, are left out.
    """
    pair_ids = truth.astype(np.uint16) * np.uint16(class_count) + predicted
    counts = np.bincount(pair_ids.ravel(), minlength=LABEL_VALUES * class_count)
    return counts[: class_count**2].reshape(class_count, class_count)


def class_iou(confusion: Counts) -> NDArray[np.float64]:
    """Return each class's IoU in percent, or NaN for a class without ground truth.

    `confusion` is … × classes × classes, and the result is … × classes.
    """
    intersection = np.diagonal(confusion, axis1=-2, axis2=-1)
    true = confusion.sum(-1)
    predicted = confusion.sum(-2)
    union = true + predicted - intersection
    return np.where(true > 0, 100 * intersection / np.maximum(union, 1), np.nan)


def class_groups(old: Sequence[int], new: Sequence[int]) -> dict[str, list[int]]:
    """Return the class ids that each mean IoU averages over, by metric name."""
    return {
        "miou": [0, *old, *new],
        "miou_instruments": [*old, *new],
        "miou_old": list(old),
        "miou_new": list(new),
    }


def iou_metrics(
    confusion: Counts, names: Sequence[str], old: Sequence[int], new: Sequence[int]
) -> dict[str, float]:
    """Return the mean IoUs (All, Old and New), and each class's IoU and share of the predictions.

    `old` holds the ids of the base step's instruments, and `new` those added since. An IoU is left
    out if none of its classes has ground truth.
    """
    iou = class_iou(confusion)
    groups = class_groups(old, new)
    learned = groups["miou"]
    groups |= {f"iou/{names[class_id]}": [class_id] for class_id in learned}
    metrics = {}
    for name, class_ids in groups.items():
        scores = [iou[class_id] for class_id in class_ids if not np.isnan(iou[class_id])]
        if scores:
            metrics[name] = float(np.mean(scores))
    # Background IoU hides a collapse into background; the predicted shares show it.
    shares = 100 * confusion.sum(0) / max(int(confusion.sum()), 1)
    return metrics | {f"share/{names[class_id]}": float(shares[class_id]) for class_id in learned}


def pooled_metrics(confusion: Counts, names: Sequence[str]) -> dict[str, float]:
    """Return the IoUs and Dice scores of a model that has all classes, with no Old and New."""
    metrics = iou_metrics(confusion, names, old=range(1, len(names)), new=())
    metrics.pop("miou_old", None)
    dice = {
        f"dice/{name}": float(200 * iou / (100 + iou))
        for name, iou in zip(names, class_iou(confusion), strict=True)
        if not np.isnan(iou)
    }
    mean = {"dice": float(np.mean(list(dice.values())))} if dice else {}
    return metrics | mean | dice
