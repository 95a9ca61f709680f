"""Measures how long a packaged model takes for one frame."""

import time
from statistics import median
from typing import Any

import numpy as np

from surg.data.store.dataset import Dataset

WARM_UP_RUNS = 3
TIMED_RUNS = 15
MAX_SECONDS = 3.0  # a slow model gets fewer runs, of which the first warms up
MIN_RUNS = 4


def latency_ms(segmenter: Any, dataset: Dataset) -> float:
    """Return the median time from a decoded frame to its label map, at the frame's own size."""
    frame = np.asarray(dataset.image(dataset.splits().index("train")))
    seconds: list[float] = []
    while len(seconds) < WARM_UP_RUNS + TIMED_RUNS:
        started = time.perf_counter()
        segmenter.segment([frame])  # its result is on the host, so a GPU has finished
        seconds.append(time.perf_counter() - started)
        if len(seconds) >= MIN_RUNS and sum(seconds) > MAX_SECONDS:
            break
    return 1000 * median(seconds[1:][-TIMED_RUNS:])
