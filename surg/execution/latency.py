"""The `latency_ms` objective: how long a trial's packaged model takes for one frame."""

import time
from collections.abc import Mapping
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch

from surg.data.store.dataset import Dataset
from surg.engine.entry import CacheEntry
from surg.execution.task import LATENCY
from surg.inference.loader import load_segmenter
from surg.pipeline.recipe import Recipe

WARM_UP_RUNS = 3
TIMED_RUNS = 15


def measure_latency(
    recipe: Recipe, entries: Mapping[str, CacheEntry], dataset: Dataset, device: torch.device
) -> dict[str, float]:
    """Measure the median time from a decoded frame to its label map, at the frame's own size.

    It depends on the machine, so it is never cached.
    """
    first_train_row = dataset.splits().index("train")
    frame = np.asarray(dataset.image(first_train_row))
    with TemporaryDirectory() as folder:
        recipe.package(entries, dataset, Path(folder))
        segmenter = load_segmenter(Path(folder), device)
        seconds = []
        for _ in range(WARM_UP_RUNS + TIMED_RUNS):
            started = time.perf_counter()
            segmenter.segment([frame])  # its result is on the host, so a GPU has finished
            seconds.append(time.perf_counter() - started)
    return {LATENCY: 1000 * median(seconds[WARM_UP_RUNS:])}
