"""The EndoVis metrics (Challenge, ISINet and mean class IoU), which average over frames.

Each is a ratio of sums over frames. `frame_terms` gives a frame's numerators and denominators, so
terms can be added up per video, resampled, and turned into figures by `frame_metrics`:

    terms = frame_terms(overlaps(confusion_matrix(truth, predicted, class_count)))
    frame_metrics(terms + terms_of_other_frames, class_names)["challenge_iou"]
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from surg.metrics.confusion import Counts

# They differ on frames without instruments: ISINet skips what TP-SIS rewards or punishes.
Rules = Literal["isinet", "tpsis"]
# … × (`RATIOS`, then each instrument class) × (numerator, denominator)
Terms = NDArray[np.float64]

RATIOS = ("challenge_iou", "isi_iou", "presence_precision", "presence_recall", "absent_area")


def overlaps(confusion: Counts) -> Counts:
    """… × truth × prediction → … × (shared, true, predicted pixels) × classes."""
    shared = np.diagonal(confusion, axis1=-2, axis2=-1)
    return np.stack([shared, confusion.sum(-1), confusion.sum(-2)], axis=-2)


def frame_terms(counts: Counts, rules: Rules = "isinet") -> Terms:
    """From the `overlaps` of single frames, over any leading axes. Class 0 is background."""
    shared, true, predicted = np.moveaxis(counts[..., 1:], -2, 0)
    iou = shared / np.maximum(true + predicted - shared, 1)
    is_true, is_predicted = true > 0, predicted > 0
    defined = is_true | is_predicted
    any_true, any_defined = is_true.any(-1), defined.any(-1)
    challenge = iou.sum(-1) / np.maximum(is_true.sum(-1), 1), any_true
    isi = iou.sum(-1) / np.maximum(defined.sum(-1), 1), any_defined
    if rules == "tpsis":
        every_frame = np.ones_like(any_true)
        challenge = challenge[0] + ~any_defined, every_frame
        isi = isi[0] + ~any_defined, every_frame
        defined = defined | (any_defined & ~any_true)[..., None]
    found = (is_true & is_predicted).sum(-1)
    precision, recall = (found, is_predicted.sum(-1)), (found, is_true.sum(-1))
    absent_area = (predicted * ~is_true).sum(-1), counts[..., 1, :].sum(-1)
    ratios = [np.stack(pair, -1) for pair in (challenge, isi, precision, recall, absent_area)]
    return np.concatenate([np.stack(ratios, -2), np.stack([iou, defined], -1)], -2)


def term_names(class_names: Sequence[str]) -> list[str]:
    return [*RATIOS, *(f"class_iou/{name}" for name in class_names[1:])]


def frame_metrics(terms: Terms, names: Sequence[str]) -> dict[str, float]:
    """Percentages from summed terms. A figure that no frame defines is left out.

    `names` are the classes in id order, background first.
    """
    keys = term_names(names)
    metrics = {
        key: float(100 * total / count)
        for key, (total, count) in zip(keys, terms, strict=True)
        if count
    }
    per_class = [metrics[key] for key in keys[len(RATIOS) :] if key in metrics]
    return metrics | ({"mc_iou": float(np.mean(per_class))} if per_class else {})
