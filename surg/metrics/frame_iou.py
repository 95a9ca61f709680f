"""The EndoVis metrics (Challenge, ISINet and mean class IoU), which average over frames.

Each is a ratio of sums over frames. `frame_terms` gives a frame's numerators and denominators.
These terms can be added up per video and resampled, and `frame_metrics` turns them into scores:

    terms = frame_terms(overlaps(confusion_matrix(truth, predicted, class_count)))
    frame_metrics(terms + terms_of_other_frames, class_names)["challenge_iou"]
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from surg.metrics.confusion import Counts

# The two conventions differ on frames without instruments: TP-SIS scores cases that ISINet skips.
ScoringRules = Literal["isinet", "tpsis"]
# … × (`FRAME_METRICS`, then each instrument class) × (numerator, denominator)
Terms = NDArray[np.float64]

FRAME_METRICS = ("challenge_iou", "isi_iou", "presence_precision", "presence_recall", "absent_area")


def overlaps(confusion: Counts) -> Counts:
    """Reduce confusion matrices to the three pixel counts that an IoU needs.

    `confusion` is … × truth × prediction. The result is … × (intersection, true, predicted) ×
    classes.
    """
    intersection = np.diagonal(confusion, axis1=-2, axis2=-1)
    return np.stack([intersection, confusion.sum(-1), confusion.sum(-2)], axis=-2)


def frame_terms(counts: Counts, rules: ScoringRules = "isinet") -> Terms:
    """Return each metric's numerator and denominator, from the `overlaps` of single frames.

    `counts` is … × 3 × classes, where class 0 is background.
    """
    intersection, true, predicted = np.moveaxis(counts[..., 1:], -2, 0)  # each … × instruments
    iou = intersection / np.maximum(true + predicted - intersection, 1)
    is_true = true > 0
    is_predicted = predicted > 0
    is_scored = is_true | is_predicted
    any_true = is_true.any(-1)
    any_scored = is_scored.any(-1)

    challenge_iou = iou.sum(-1) / np.maximum(is_true.sum(-1), 1)
    isi_iou = iou.sum(-1) / np.maximum(is_scored.sum(-1), 1)
    if rules == "tpsis":
        # A frame without instruments scores 1 if none is predicted, and else 0 for every class.
        correctly_empty = ~any_scored
        wrongly_filled = any_scored & ~any_true
        every_frame = np.ones_like(any_true)
        challenge = (challenge_iou + correctly_empty, every_frame)
        isi = (isi_iou + correctly_empty, every_frame)
        is_scored = is_scored | wrongly_filled[..., None]
    else:
        challenge = (challenge_iou, any_true)
        isi = (isi_iou, any_scored)

    detected = (is_true & is_predicted).sum(-1)
    precision = (detected, is_predicted.sum(-1))
    recall = (detected, is_true.sum(-1))
    absent_class_pixels = (predicted * ~is_true).sum(-1)
    all_pixels = counts[..., 1, :].sum(-1)
    absent_area = (absent_class_pixels, all_pixels)

    pairs = (challenge, isi, precision, recall, absent_area)  # in the order of FRAME_METRICS
    overall = np.stack([np.stack(pair, -1) for pair in pairs], -2)  # … × 5 × 2
    per_class = np.stack([iou, is_scored], -1)  # … × instruments × 2
    return np.concatenate([overall, per_class], -2)


def term_names(class_names: Sequence[str]) -> list[str]:
    """Return the metric name of each row of `Terms`."""
    return [*FRAME_METRICS, *(f"class_iou/{name}" for name in class_names[1:])]


def frame_metrics(terms: Terms, class_names: Sequence[str]) -> dict[str, float]:
    """Return the metrics in percent, from terms that are summed over frames.

    `class_names` are in id order, background first. A metric that no frame defines is left out.
    """
    names = term_names(class_names)
    metrics = {
        name: float(100 * numerator / denominator)
        for name, (numerator, denominator) in zip(names, terms, strict=True)
        if denominator
    }
    class_ious = [metrics[name] for name in names[len(FRAME_METRICS) :] if name in metrics]
    if class_ious:
        metrics["mc_iou"] = float(np.mean(class_ious))
    return metrics
