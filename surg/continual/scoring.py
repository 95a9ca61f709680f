"""Scoring a model on a split. Counts are kept per video, so that intervals need no second pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from surg.data.store.frames import Frames, Pixels, Rows
from surg.data.store.overlay import overlay, sheet
from surg.errors import UserError
from surg.metrics.confusion import Counts, confusion_matrix, iou_metrics
from surg.models.deeplab import DeepLab, best_channels
from surg.training.device import exact_inference

# A batch of rows → the model's logits at stride 4.
Predict = Callable[[Rows], Tensor]

# Fixed, since a convolution's rounding can depend on the size of its batch.
SCORING_BATCH = 8
SHEET_FRAMES = 6


@dataclass(frozen=True)
class SplitScores:
    videos: Rows
    confusion: Counts  # videos × truth × prediction, in the dataset's class ids
    metrics: dict[str, float]
    sheet: Image.Image  # truth above prediction

    @property
    def counts(self) -> dict[str, Counts]:
        return {"videos": self.videos, "confusion": self.confusion}


def full_model_predictor(model: DeepLab, frames: Frames) -> Predict:
    device = model.backbone.mean.device
    return lambda rows: model(torch.from_numpy(frames.images(rows)).to(device)).coarse_logits


def in_dataset_ids(counts: Counts, channels: Sequence[int], unlabelled: np.ndarray) -> Counts:
    """Videos × truth ids × predicted channels → square matrices of the classes learned so far."""
    confusion = np.zeros_like(counts)
    confusion[:, :, channels] = counts[:, :, : len(channels)]
    future = np.setdiff1d(np.arange(counts.shape[1]), channels)
    confusion[:, 0] += confusion[:, future].sum(1)
    confusion[:, future] = 0
    # Where a class is not labelled, predicting it can be neither right nor wrong.
    excused = confusion * unlabelled[:, None, :]
    confusion -= excused
    confusion[:, :, 0] += excused.sum(2)
    return confusion


def score_split(
    predict: Predict, frames: Frames, split: str, channels: Sequence[int], base_count: int
) -> SplitScores:
    """`channels` holds each channel's class id; Old is the first `base_count` after 0."""
    rows = frames.rows(split)
    if not len(rows):
        raise UserError(f"The dataset has no '{split}' frames to score.")
    class_count = len(frames.classes)
    videos, video_of = np.unique(frames.video[rows], return_inverse=True)
    counts = np.zeros((len(videos), class_count, class_count), np.int64)
    shown = _telling_rows(frames, rows, channels)
    examples: dict[int, Pixels] = {}
    with exact_inference():
        for start in range(0, len(rows), SCORING_BATCH):
            batch = rows[start : start + SCORING_BATCH]
            logits = predict(batch)
            if not logits.sum().isfinite():
                raise FloatingPointError("The model's output is not a number.")
            predicted = best_channels(logits, frames.size).cpu().numpy()
            for at, truth in enumerate(frames.masks(batch)):
                counts[video_of[start + at]] += confusion_matrix(truth, predicted[at], class_count)
                if batch[at] in shown:
                    examples[batch[at]] = np.array(channels, np.uint8)[predicted[at]]
    confusion = in_dataset_ids(counts, channels, frames.unlabelled[videos])
    old, new = channels[1 : 1 + base_count], channels[1 + base_count :]
    metrics = iou_metrics(confusion.sum(0), frames.classes, old, new)
    images = frames.images(shown)
    pictures = [frames.masks(shown), np.stack([examples[row] for row in shown])]
    return SplitScores(
        videos,
        confusion,
        {f"{split}/{name}": value for name, value in metrics.items()},
        sheet([overlay(images, labels) for labels in pictures]),
    )


def _telling_rows(frames: Frames, rows: Rows, channels: Sequence[int]) -> Rows:
    """A frame of each class, the newest first; the same for every trial."""
    showing = (rows[frames.present[rows, class_id]] for class_id in reversed(channels))
    middles = [found[len(found) // 2] for found in showing if len(found)] or [rows[0]]
    return np.array(list(dict.fromkeys(middles))[:SHEET_FRAMES])
