"""Accumulates frame-averaged and pixel-pooled metrics from any model's label maps."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from surg.data.store.run_length import RunLengthMask, align
from surg.metrics.confusion import LABEL_VALUES, Counts, pooled_metrics
from surg.metrics.frame_iou import FRAME_METRICS, ScoringRules, frame_metrics, frame_terms, overlaps


def run_length_confusion(
    truth: RunLengthMask, predicted: RunLengthMask, class_count: int = LABEL_VALUES
) -> Counts:
    """Return the confusion matrix of two run-length masks.

    At annotation resolution there are far fewer runs than pixels, so this is faster than
    `confusion_matrix`.
    """
    (true_ids, predicted_ids), lengths = align([truth, predicted])
    scored = true_ids < class_count
    confusion = np.zeros((class_count, class_count), np.int64)
    np.add.at(confusion, (true_ids[scored], predicted_ids[scored]), lengths[scored])
    return confusion


class MetricAccumulator:
    """Sums counts per video. Add each frame, at the size to score it at, then read the metrics.

    `class_names` has background first. `videos` holds the video of every frame that will be added.
    """

    def __init__(
        self, class_names: Sequence[str], videos: NDArray[np.int64], rules: ScoringRules = "isinet"
    ) -> None:
        self._class_names = class_names
        self._rules = rules
        self.videos: NDArray[np.int64] = np.unique(videos)
        class_count = len(class_names)
        self.confusion = np.zeros((len(self.videos), class_count, class_count), np.int64)
        self.terms = np.zeros((len(self.videos), len(FRAME_METRICS) + class_count - 1, 2))

    def add(
        self,
        video: int,
        truth: RunLengthMask,
        predicted: RunLengthMask,
        unlabelled: NDArray[np.bool_] | None = None,
    ) -> Counts:
        """Add one frame, and return its confusion matrix.

        `unlabelled` marks the classes that the frame's source dataset does not annotate.
        Predictions of those count as background.
        """
        confusion = run_length_confusion(truth, predicted, len(self._class_names))
        if unlabelled is not None:
            confusion[:, 0] += confusion[:, unlabelled].sum(1)
            confusion[:, unlabelled] = 0
        row = np.searchsorted(self.videos, video)
        self.confusion[row] += confusion
        self.terms[row] += frame_terms(overlaps(confusion), self._rules)
        return confusion

    def frame_metrics(self) -> dict[str, float]:
        """Return the metrics that average over frames, such as Challenge and ISINet IoU."""
        return frame_metrics(self.terms.sum(0), self._class_names)

    def pooled_metrics(self) -> dict[str, float]:
        """Return IoU and Dice, mean and per class, pooled over the pixels of all frames."""
        return pooled_metrics(self.confusion.sum(0), self._class_names)
