"""Scores a split at its annotations' resolution, so that any two models can be compared."""

from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from surg.data.store.dataset import Dataset
from surg.data.store.frames import Frames
from surg.data.store.run_length import RunLengthMask
from surg.digests import json_digest
from surg.metrics.accumulator import MetricAccumulator
from surg.progress import ReportProgress

BATCH_SIZE = 8


def native_metrics(
    segmenter: Any, dataset: Dataset, frames: Frames, split: str, report: ReportProgress
) -> dict[str, float]:
    """Return the per-frame and pooled metrics that `surg score` would give the model's labels."""
    rows = frames.rows(split)
    accumulator = MetricAccumulator(dataset.classes, frames.video[rows])
    for start in range(0, len(rows), BATCH_SIZE):
        batch = rows[start : start + BATCH_SIZE].tolist()
        predicted = segmenter.segment([np.asarray(dataset.image(row)) for row in batch])
        for row, labels in zip(batch, predicted, strict=True):
            video = frames.video[row]
            truth = RunLengthMask.of(np.asarray(dataset.mask(row)))
            accumulator.add(video, truth, RunLengthMask.of(labels), frames.unlabelled[video])
        report(f"Scoring {split}", start + len(batch), len(rows))
    metrics = accumulator.frame_metrics() | accumulator.pooled_metrics()
    return {f"native/{split}/{name}": value for name, value in metrics.items()}


def split_digest(dataset: Dataset, frames: Frames, split: str) -> str:
    """Return a digest of this split's content alone. Adding training frames does not change it."""
    content = sorted(
        (
            xxh3_128_hexdigest(dataset.image(row).tobytes()),
            xxh3_128_hexdigest(dataset.mask(row).tobytes()),
            frames.unlabelled[frames.video[row]].tolist(),
        )
        for row in frames.rows(split).tolist()
    )
    return json_digest([dataset.classes, content])
