"""Scores a text-prompted model's predictions on a split, with counts per video."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from surg.data.store.dataset import IGNORE, Dataset
from surg.data.store.frames import Frames, Pixels, Rows
from surg.data.store.overlay import overlay, sheet
from surg.data.store.run_length import RunLengthMask
from surg.metrics.accumulator import MetricAccumulator
from surg.metrics.frame_iou import FRAME_METRICS, ScoringRules
from surg.rosis.model.combine import (
    CombineRule,
    FramePrediction,
    combine_passes,
    decide_classes,
    label_map,
)
from surg.rosis.model.predictor import PromptPredictor
from surg.rosis.model.segmenter import PromptedSegmenter
from surg.rosis.prompts import ClassPrompts

OVERLAY_FRAMES = 6
MAX_VALIDATION_FRAMES = 100  # for the score during training
ORACLE_METRICS = ("challenge_iou", "isi_iou", "mc_iou")


@dataclass(frozen=True)
class PromptScores:
    metrics: dict[str, float]
    counts: dict[str, NDArray[Any]]  # each has a row per video
    overlays: Image.Image  # a few frames, with the truth above the prediction

    def metrics_under(self, split: str) -> dict[str, float]:
        """Return the metrics with the split's prefix, as in `val/miou`."""
        return {f"{split}/{name}": value for name, value in self.metrics.items()}


def load_annotations(dataset: Dataset, rows: Rows) -> list[RunLengthMask]:
    """Return the rows' true masks, at the size at which they were annotated."""
    return [RunLengthMask.of(np.asarray(dataset.mask(row))) for row in rows.tolist()]


def metric_names(classes: Sequence[str]) -> list[str]:
    """Return the names that `score_predictions` can report."""
    names = [*FRAME_METRICS, "mc_iou", "miou", "miou_instruments", "dice"]
    names += ["existence_precision", "existence_recall"]
    names += [f"oracle/{name}" for name in ORACLE_METRICS]
    names += [f"class_iou/{name}" for name in classes[1:]]
    return names + [f"{kind}/{name}" for kind in ("iou", "dice", "share") for name in classes]


def score_predictions(
    predictions: Iterable[FramePrediction],
    annotations: Sequence[RunLengthMask],
    frames: Frames,
    rows: Rows,
    *,
    class_ids: Sequence[int],
    threshold: float,
    rules: ScoringRules,
) -> PromptScores:
    """Score a prediction for each row. Its classes are in the order of `class_ids`.

    The EndoVis metrics are computed at the size of `annotations`, and mIoU at that of `frames`.
    Pixels of classes that are not in `class_ids` are ignored. The oracle metrics leave out the
    predictions of classes that are not in the frame.
    """
    ids = np.array(class_ids)
    full_size = MetricAccumulator(frames.classes, frames.video[rows], rules)
    oracle = MetricAccumulator(frames.classes, frames.video[rows], rules)
    network_size = MetricAccumulator(frames.classes, frames.video[rows], rules)
    videos = full_size.videos
    existence_counts = np.zeros((len(videos), 2, 2), np.int64)  # videos × present × found
    ignore_other_classes = np.full(IGNORE + 1, IGNORE, np.uint8)  # a lookup table
    ignore_other_classes[[0, *ids]] = [0, *ids]
    overlay_rows = rows[np.unique(np.linspace(0, len(rows) - 1, OVERLAY_FRAMES).astype(int))]
    overlay_labels: list[Pixels] = []

    def labels_at(class_maps: Tensor, size: tuple[int, int]) -> RunLengthMask:
        return RunLengthMask.of(label_map(class_maps, class_ids, threshold, size))

    for row, annotation, (class_maps, found) in zip(rows, annotations, predictions, strict=True):
        video = frames.video[row]
        unlabelled = frames.unlabelled[video]
        truth = annotation.with_values(ignore_other_classes[annotation.values])
        present = (truth.pixels_per_class(len(frames.classes))[ids] > 0) | (ids == 0)

        predicted = labels_at(class_maps, truth.shape)
        full_size.add(video, truth, predicted, unlabelled)

        predicts_absent_class = not np.isin(predicted.values, [0, *ids[present]]).all()
        if predicts_absent_class:  # otherwise the oracle's labels are the same
            present_maps = class_maps * class_maps.new_tensor(present)[:, None, None]
            predicted = labels_at(present_maps, truth.shape)
        oracle.add(video, truth, predicted, unlabelled)

        small_truth = RunLengthMask.of(ignore_other_classes[frames.masks(np.array([row]))[0]])
        small_predicted = labels_at(class_maps, frames.size)
        network_size.add(video, small_truth, small_predicted, unlabelled)
        if row in overlay_rows:
            overlay_labels.append(small_predicted.to_array())

        scored = (ids > 0) & ~unlabelled[ids]
        cells = (2 * present + found.numpy())[scored]  # indices into the flattened 2 × 2 counts
        frame_counts = np.bincount(cells, minlength=4).reshape(2, 2)
        existence_counts[np.searchsorted(videos, video)] += frame_counts

    metrics = full_size.frame_metrics() | network_size.pooled_metrics()
    metrics |= _existence_metrics(existence_counts.sum(0))
    for name, value in oracle.frame_metrics().items():
        if name in ORACLE_METRICS:
            metrics[f"oracle/{name}"] = value
    counts = {
        "videos": videos,
        "confusion": network_size.confusion,
        "terms": full_size.terms,
        "oracle_terms": oracle.terms,
        "existence": existence_counts,
    }
    images = frames.images(overlay_rows)
    truth_overlays = overlay(images, frames.masks(overlay_rows))
    predicted_overlays = overlay(images, np.stack(overlay_labels))
    return PromptScores(metrics, counts, sheet([truth_overlays, predicted_overlays]))


def score_segmenter(
    segmenter: PromptedSegmenter, dataset: Dataset, frames: Frames, split: str, rules: ScoringRules
) -> PromptScores:
    """Run a packaged model on a split, and score it as the `evaluate` stage does."""
    rows = frames.rows(split)
    images = (frames.images(np.array([row]))[0] for row in rows)
    return score_predictions(
        map(segmenter.predict_frame, images),
        load_annotations(dataset, rows),
        frames,
        rows,
        class_ids=segmenter.class_ids,
        threshold=segmenter.rule.mask_threshold,
        rules=rules,
    )


def validation_score(
    predictor: PromptPredictor, frames: Frames, prompts: ClassPrompts, class_ids: Sequence[int]
) -> float:
    """Return a cheap ISINet IoU, for pruning a training.

    It uses one kind of prompt, no second pass, the network's size and a subset of the frames.
    """
    rows = frames.rows("val")
    step = math.ceil(len(rows) / MAX_VALIDATION_FRAMES)
    text_features = predictor.encode_text(prompts.flat())
    rule = CombineRule()
    accumulator = MetricAccumulator(frames.classes, frames.video[rows])
    for row in rows[::step]:
        batch = np.array([row])
        image_features = predictor.encode_images(torch.from_numpy(frames.images(batch)))
        output = predictor.predict_all_pairs(image_features, text_features)  # 1 × classes
        first_pass = output.map(lambda logits: logits.transpose(0, 1))  # classes × 1
        decisions = decide_classes(first_pass, None, rule, frames.size)
        class_maps = combine_passes(first_pass, decisions, frames.size).class_maps
        predicted = label_map(class_maps, class_ids, rule.mask_threshold, frames.size)
        truth = RunLengthMask.of(frames.masks(batch)[0])
        video = frames.video[row]
        accumulator.add(video, truth, RunLengthMask.of(predicted), frames.unlabelled[video])
    return accumulator.frame_metrics().get("isi_iou", 0.0)


def _existence_metrics(counts: NDArray[np.int64]) -> dict[str, float]:
    """Return precision and recall, from present × found counts.

    A model that finds nothing has a precision of 0, so that a sweep can still rank it.
    """
    true_positives = counts[1, 1]
    found, present = counts[:, 1].sum(), counts[1].sum()
    return {
        "existence_precision": float(100 * true_positives / max(found, 1)),
        "existence_recall": float(100 * true_positives / max(present, 1)),
    }
