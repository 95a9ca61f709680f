"""The `latency_ms` objective: how long a trial's packaged model takes for one frame."""

import time
from collections.abc import Mapping
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch

from surg.data.store import Dataset
from surg.pipeline.entry import Entry
from surg.pipeline.loader import load_segmenter
from surg.pipeline.recipe import Recipe
from surg.search.outcome import LATENCY

WARM_UP_RUNS, TIMED_RUNS = 3, 15


def measure_latency(
    recipe: Recipe, entries: Mapping[str, Entry], dataset: Dataset, device: torch.device
) -> dict[str, float]:
    """The median time from a decoded frame to its label map, both at the frame's own size.

    It depends on the machine, so it is never cached.
    """
    frame = np.asarray(dataset.image(dataset.splits().index("train")))
    with TemporaryDirectory() as folder:
        recipe.package(entries, dataset, Path(folder))
        segmenter, seconds = load_segmenter(Path(folder), device), []
        for _ in range(WARM_UP_RUNS + TIMED_RUNS):
            started = time.perf_counter()
            segmenter.segment([frame])  # its result is on the host, so a GPU has finished
            seconds.append(time.perf_counter() - started)
    return {LATENCY: 1000 * median(seconds[WARM_UP_RUNS:])}
