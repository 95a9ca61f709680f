"""Scores a model on a split. Counts are per video, so that intervals need no second pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from surg.data.store.frames import Frames, Pixels, Rows
from surg.data.store.overlay import overlay, sheet
from surg.errors import UserError
from surg.metrics.confusion import Counts, confusion_matrix, iou_metrics, pooled_metrics
from surg.metrics.counts import Tables
from surg.metrics.frame_iou import Terms, frame_metrics, frame_terms, overlaps, term_names
from surg.models.network import SegmentationModel, upsampled_argmax
from surg.training.device import float32_inference
from surg.training.stored_features import expect_rows

# Takes a batch of frame rows, and returns the model's coarse logits.
Predictor = Callable[[Rows], Tensor]

# Fixed, since a convolution's rounding can depend on the size of its batch.
SCORING_BATCH = 8
MAX_EXAMPLE_FRAMES = 6


@dataclass(frozen=True)
class SplitScores:
    videos: Rows
    confusion: Counts  # videos × truth × prediction, in the dataset's class ids
    terms: Terms | None  # of the metrics that average over frames, summed for each video
    metrics: dict[str, float]
    sheet: Image.Image  # example frames, with the truth above the prediction

    @property
    def counts(self) -> Tables:
        """Return the arrays that the `evaluate` stage stores."""
        tables = {"videos": self.videos, "confusion": self.confusion}
        return tables if self.terms is None else {**tables, "terms": self.terms}


def full_model_predictor(model: SegmentationModel, frames: Frames) -> Predictor:
    """Return a function for `score_split` that runs the backbone and the head on frames."""

    def predict(rows: Rows) -> Tensor:
        images = torch.from_numpy(frames.images(rows)).to(model.device)
        expect_rows(model.backbone, images, rows)
        logits: Tensor = model(images).coarse_logits
        return logits

    return predict


def score_split(
    predict: Predictor, frames: Frames, split: str, channels: Sequence[int], base_count: int | None
) -> SplitScores:
    """Predict every frame of a split, and return the counts, the IoUs and some examples.

    `channels` holds each output channel's class id. The `base_count` classes after background are
    scored as Old, and the rest as New. With None there are no such groups, and the metrics
    include Dice and those that average over frames.
    """
    rows = frames.rows(split)
    if not len(rows):
        raise UserError(f"The dataset has no '{split}' frames to score.")
    class_count = len(frames.classes)
    videos, video_indices = np.unique(frames.video[rows], return_inverse=True)
    counts = np.zeros((len(videos), class_count, class_count), np.int64)
    example_rows = _choose_examples(frames, rows, channels)
    example_predictions: dict[int, Pixels] = {}
    terms = np.zeros((len(videos), len(term_names(frames.classes)), 2))
    with float32_inference():
        for start in range(0, len(rows), SCORING_BATCH):
            batch = rows[start : start + SCORING_BATCH]
            logits = predict(batch)
            if not logits.sum().isfinite():
                raise FloatingPointError("The model's output is not a number.")
            predictions = upsampled_argmax(logits, frames.size).cpu().numpy()
            for index, truth in enumerate(frames.masks(batch)):
                row, predicted = batch[index], predictions[index]
                video = video_indices[start + index]
                frame_counts = confusion_matrix(truth, predicted, class_count)
                counts[video] += frame_counts
                if base_count is None:
                    unlabelled = frames.unlabelled[videos[[video]]]
                    frame_confusion = to_class_ids(frame_counts[None], channels, unlabelled)[0]
                    terms[video] += frame_terms(overlaps(frame_confusion))
                if row in example_rows:
                    example_predictions[row] = np.array(channels, np.uint8)[predicted]

    confusion = to_class_ids(counts, channels, frames.unlabelled[videos])
    if base_count is None:
        metrics = pooled_metrics(confusion.sum(0), frames.classes)
        metrics |= frame_metrics(terms.sum(0), frames.classes)
    else:
        old = channels[1 : 1 + base_count]
        new = channels[1 + base_count :]
        metrics = iou_metrics(confusion.sum(0), frames.classes, old, new)

    images = frames.images(example_rows)
    true_labels = frames.masks(example_rows)
    predicted_labels = np.stack([example_predictions[row] for row in example_rows])
    return SplitScores(
        videos,
        confusion,
        terms if base_count is None else None,
        {f"{split}/{name}": value for name, value in metrics.items()},
        sheet([overlay(images, true_labels), overlay(images, predicted_labels)]),
    )


def to_class_ids(counts: Counts, channels: Sequence[int], unlabelled: np.ndarray) -> Counts:
    """Convert counts (videos × true class ids × predicted channels) to class ids on both axes.

    Classes that the model has not learned yet count as background. So does a predicted class that
    the video does not label, as given by `unlabelled` (videos × class ids).
    """
    confusion = np.zeros_like(counts)
    confusion[:, :, channels] = counts[:, :, : len(channels)]
    future_classes = np.setdiff1d(np.arange(counts.shape[1]), channels)
    confusion[:, 0] += confusion[:, future_classes].sum(1)
    confusion[:, future_classes] = 0
    # Where a class is not labelled, predicting it can be neither right nor wrong.
    unverifiable = confusion * unlabelled[:, None, :]
    confusion -= unverifiable
    confusion[:, :, 0] += unverifiable.sum(2)
    return confusion


def _choose_examples(frames: Frames, rows: Rows, channels: Sequence[int]) -> Rows:
    """Return a frame that shows each class, newest class first. Every trial gets the same ones."""
    examples = []
    for class_id in reversed(channels):
        with_class = rows[frames.present[rows, class_id]]
        if len(with_class):
            examples.append(with_class[len(with_class) // 2])
    distinct = list(dict.fromkeys(examples)) or [rows[0]]
    return np.array(distinct[:MAX_EXAMPLE_FRAMES])
