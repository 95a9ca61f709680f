"""Scores a split at its annotations' resolution, so that any two models can be compared."""

from collections.abc import Callable
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from surg.data.store.dataset import Dataset
from surg.data.store.frames import Frames, Pixels, Rows
from surg.data.store.run_length import RunLengthMask
from surg.digests import json_digest
from surg.metrics.accumulator import MetricAccumulator
from surg.metrics.surface_distance import frame_nsd, nsd_metrics
from surg.progress import ReportProgress

BATCH_SIZE = 8


def native_metrics(
    segmenter: Any, dataset: Dataset, frames: Frames, split: str, report: ReportProgress
) -> dict[str, float]:
    """Return the per-frame and pooled metrics that `surg score` would give the model's labels."""

    def label(rows: Rows) -> list[Pixels]:
        images = [np.asarray(dataset.image(row)) for row in rows.tolist()]
        return list(segmenter.segment(images))

    return native_metrics_of_labels(label, dataset, frames, split, report)


def native_metrics_of_labels(
    label: Callable[[Rows], list[Pixels]],
    dataset: Dataset,
    frames: Frames,
    split: str,
    report: ReportProgress,
) -> dict[str, float]:
    """Return those metrics for a function that gives the label maps of a batch of rows."""
    rows = frames.rows(split)
    accumulator = MetricAccumulator(dataset.classes, frames.video[rows])
    surface_scores = []
    for start in range(0, len(rows), BATCH_SIZE):
        batch = rows[start : start + BATCH_SIZE]
        for row, labels in zip(batch.tolist(), label(batch), strict=True):
            video = frames.video[row]
            truth = np.asarray(dataset.mask(row))
            unlabelled = frames.unlabelled[video]
            accumulator.add(video, RunLengthMask.of(truth), RunLengthMask.of(labels), unlabelled)
            scores = frame_nsd(truth, labels)
            surface_scores.append({id_: scores[id_] for id_ in scores if not unlabelled[id_]})
        report(f"Scoring {split}", start + len(batch), len(rows))
    metrics = accumulator.frame_metrics() | accumulator.pooled_metrics()
    metrics |= nsd_metrics(surface_scores, dataset.classes)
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
