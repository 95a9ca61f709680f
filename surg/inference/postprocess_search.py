"""Chooses a model's post-processing on the validation frames.

An option is taken only if it raises the sum of mIoU and ISINet IoU clearly, and leaves mIoU no
lower than without post-processing. So voting stays off where classes touch, as anatomy does.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from surg.continual.batches import coarse_labels
from surg.continual.scoring import SCORING_BATCH, Predictor, to_class_ids
from surg.data.store.frames import Frames
from surg.metrics.confusion import Counts, class_iou, confusion_matrix
from surg.metrics.frame_iou import frame_metrics, frame_terms, overlaps
from surg.models.network import upsampled_argmax
from surg.models.postprocess import Postprocessor, class_confidence, foreground_components
from surg.settings import Settings
from surg.training.device import float32_inference

MIN_AREAS = (0.0, 0.001, 0.002, 0.005)
THRESHOLDS = (0.5, 0.7, 0.9)
MIN_GAIN = 0.25  # in points; anything less may be luck
MAX_BATCHES = 64  # spread over the split, which bounds the time and the memory


class PostprocessChoices(Settings):
    vote: bool | None = None
    """Give each connected component its most probable class. Null decides on validation frames."""
    min_area: float | None = Field(None, ge=0, le=1)
    """Drop components under this share of the frame. Null decides on validation frames."""
    threshold: float | None = Field(None, ge=0, le=1)
    """The confidence that a class needs to be in a frame. Null decides one for each class."""


def choose_postprocessor(
    predict: Predictor, frames: Frames, channels: Sequence[int], choices: PostprocessChoices
) -> Postprocessor:
    """Return the post-processing that scores best, among those that `choices` leaves open."""
    best = Postprocessor(
        thresholds=(choices.threshold or 0.0,) * (len(channels) - 1),
        vote=bool(choices.vote),
        min_area=choices.min_area or 0.0,
    )
    with float32_inference():
        scorer = _Scorer(predict, frames, channels)
        least_miou, best_score = scorer.score(best)

        def consider(candidates: list[Postprocessor]) -> None:
            nonlocal best, best_score
            for candidate in candidates:
                miou, score = scorer.score(candidate)
                if miou >= least_miou and score > best_score + MIN_GAIN:
                    best = candidate
                    best_score = score

        votes = (False, True) if choices.vote is None else (choices.vote,)
        areas = MIN_AREAS if choices.min_area is None else (choices.min_area,)
        consider([replace(best, vote=vote, min_area=area) for vote, area in product(votes, areas)])
        if choices.threshold is None:
            for index, class_id in enumerate(channels[1:]):
                # Suppressing a class that no frame shows could only look like a gain.
                if scorer.is_present[class_id]:
                    consider(list(_with_thresholds(best, index)))
    return best


def _with_thresholds(postprocessor: Postprocessor, index: int) -> Iterator[Postprocessor]:
    for threshold in THRESHOLDS:
        thresholds = list(postprocessor.thresholds)
        thresholds[index] = threshold
        yield replace(postprocessor, thresholds=tuple(thresholds))


class _ValidationFrame:
    """One frame's logits and labels. It caches results, since most options leave it alone."""

    def __init__(self, logits: Tensor, labels: Tensor, class_count: int) -> None:
        self._logits = logits[None]
        self._labels = labels.numpy()
        self._class_count = class_count
        self._confidence = class_confidence(self._logits)[0, 1:].tolist()
        self._is_predicted = (logits[1:] > logits[0]).flatten(1).any(1).tolist()
        self._components: dict[tuple[bool, ...], Tensor] = {}
        self._counts: dict[object, Counts] = {}

    def counts(self, postprocessor: Postprocessor) -> Counts:
        """Return the confusion matrix (true class ids × predicted channels)."""
        classes = zip(self._is_predicted, self._confidence, postprocessor.thresholds, strict=True)
        suppressed = tuple(
            predicted and confidence < least for predicted, confidence, least in classes
        )
        key = (suppressed, postprocessor.vote, postprocessor.min_area)
        if key not in self._counts:
            logits = postprocessor.suppress_absent_classes(self._logits)
            if postprocessor.vote or postprocessor.min_area:
                if suppressed not in self._components:
                    self._components[suppressed] = foreground_components(logits)
                logits = postprocessor.clean_components(logits, self._components[suppressed])
            predicted = upsampled_argmax(logits, self._labels.shape)[0].cpu().numpy()
            self._counts[key] = confusion_matrix(self._labels, predicted, self._class_count)
        return self._counts[key]


class _Scorer:
    """Scores post-processing at a quarter of the frames' size, which is 16 times as quick."""

    def __init__(self, predict: Predictor, frames: Frames, channels: Sequence[int]) -> None:
        rows = frames.rows("val")
        batches = [
            rows[start : start + SCORING_BATCH] for start in range(0, len(rows), SCORING_BATCH)
        ]
        batches = batches[:: math.ceil(len(batches) / MAX_BATCHES)]
        self._classes = frames.classes
        self._channels = channels
        self._unlabelled = frames.unlabelled[frames.video[np.concatenate(batches)]]
        self.is_present = frames.present[np.concatenate(batches)].any(0)  # by class id
        self._frames = []
        for batch in batches:
            labels = coarse_labels(torch.from_numpy(frames.masks(batch)))
            for frame_logits, frame_labels in zip(predict(batch), labels, strict=True):
                self._frames.append(
                    _ValidationFrame(frame_logits, frame_labels, len(frames.classes))
                )

    def score(self, postprocessor: Postprocessor) -> tuple[float, float]:
        """Return the mIoU, and its sum with the ISINet IoU."""
        counts = np.stack([frame.counts(postprocessor) for frame in self._frames])
        confusion = to_class_ids(counts, self._channels, self._unlabelled)  # frames × ids × ids
        miou = float(np.nanmean(class_iou(confusion.sum(0))))
        terms = frame_terms(overlaps(confusion)).sum(0)
        return miou, miou + frame_metrics(terms, self._classes).get("isi_iou", 0.0)
