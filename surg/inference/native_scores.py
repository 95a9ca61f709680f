"""A split at annotation resolution, where models of any family and size can be compared."""

from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from surg.data.run_length import RunLengthMask
from surg.data.store.dataset import Dataset
from surg.data.store.frames import Frames
from surg.digests import json_digest
from surg.metrics.tally import MetricAccumulator
from surg.progress import ReportProgress

NATIVE_BATCH = 8


def native_metrics(
    segmenter: Any, dataset: Dataset, frames: Frames, split: str, report: ReportProgress
) -> dict[str, float]:
    """Both sets of metrics: what `surg score` gives for the model's label maps."""
    rows = frames.rows(split)
    tally = MetricAccumulator(dataset.classes, frames.video[rows])
    for start in range(0, len(rows), NATIVE_BATCH):
        batch = rows[start : start + NATIVE_BATCH].tolist()
        predicted = segmenter.segment([np.asarray(dataset.image(row)) for row in batch])
        for row, labels in zip(batch, predicted, strict=True):
            video, truth = frames.video[row], RunLengthMask.of(np.asarray(dataset.mask(row)))
            tally.add(video, truth, RunLengthMask.of(labels), frames.unlabelled[video])
        report(f"Scoring {split}", start + len(batch), len(rows))
    metrics = tally.frame_metrics() | tally.pooled_metrics()
    return {f"native/{split}/{name}": value for name, value in metrics.items()}


def split_digest(dataset: Dataset, frames: Frames, split: str) -> str:
    """Of this split's content alone: it stays the same when training frames are added."""
    content = sorted(
        (
            xxh3_128_hexdigest(dataset.image(row).tobytes()),
            xxh3_128_hexdigest(dataset.mask(row).tobytes()),
            frames.unlabelled[frames.video[row]].tolist(),
        )
        for row in frames.rows(split).tolist()
    )
    return json_digest([dataset.classes, content])
