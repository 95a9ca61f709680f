"""Both sets of metrics for any model's label maps, with counts kept per video."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from surg.data.run_length import RunLengthMask, align
from surg.metrics.confusion import LABEL_VALUES, Counts, iou_metrics
from surg.metrics.frame_iou import RATIOS, Rules, frame_metrics, frame_terms, overlaps


def run_confusion(
    truth: RunLengthMask, predicted: RunLengthMask, values: int = LABEL_VALUES
) -> Counts:
    """`confusion_matrix` from runs, which at annotation resolution are far fewer than pixels."""
    (true_ids, predicted_ids), lengths = align([truth, predicted])
    scored = true_ids < values
    confusion = np.zeros((values, values), np.int64)
    np.add.at(confusion, (true_ids[scored], predicted_ids[scored]), lengths[scored])
    return confusion


class MetricAccumulator:
    """Add each frame's label maps, at whatever size they are to be scored; then read the metrics.

    `videos` holds the video of every frame to come, and `names` the classes, background first.
    """

    def __init__(
        self, names: Sequence[str], videos: NDArray[np.int64], rules: Rules = "isinet"
    ) -> None:
        self._names, self._rules = names, rules
        self.videos: NDArray[np.int64] = np.unique(videos)
        self.confusion = np.zeros((len(self.videos), len(names), len(names)), np.int64)
        self.terms = np.zeros((len(self.videos), len(RATIOS) + len(names) - 1, 2))

    def add(
        self,
        video: int,
        truth: RunLengthMask,
        predicted: RunLengthMask,
        unlabelled: NDArray[np.bool_] | None = None,
    ) -> Counts:
        """The frame's confusion. Classes that its source leaves `unlabelled` become background."""
        confusion = run_confusion(truth, predicted, len(self._names))
        if unlabelled is not None:
            confusion[:, 0] += confusion[:, unlabelled].sum(1)
            confusion[:, unlabelled] = 0
        place = np.searchsorted(self.videos, video)
        self.confusion[place] += confusion
        self.terms[place] += frame_terms(overlaps(confusion), self._rules)
        return confusion

    def frame_metrics(self) -> dict[str, float]:
        """Challenge, ISINet and mean class IoU, and their kin."""
        return frame_metrics(self.terms.sum(0), self._names)

    def pooled_metrics(self) -> dict[str, float]:
        """mIoU and per-class IoU over all pixels at once."""
        instruments = range(1, len(self._names))
        metrics = iou_metrics(self.confusion.sum(0), self._names, instruments, ())
        metrics.pop("miou_old", None)
        return metrics
