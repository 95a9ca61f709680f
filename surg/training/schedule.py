"""How long and how fast a model trains, and in what order it sees its samples."""

import math
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from surg.settings import Settings

WARM_UP_SHARE = 0.15
POLYNOMIAL_POWER = 0.9


class Schedule(Settings):
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """AdamW, or SGD with Nesterov momentum 0.9."""
    lr: float = Field(1e-3, gt=0)
    """The peak learning rate."""
    decay: Literal["one_cycle", "poly", "steps", "constant"] = "one_cycle"
    """Warm-up then cosine; polynomial with power 0.9; tenfold drops at `milestones`; or none."""
    milestones: tuple[float, ...] = (0.6, 0.8)
    """Shares of the training after which `steps` drops the rate."""
    weight_decay: float = Field(1e-4, ge=0)
    """Applied as the optimiser defines it."""
    batch_size: int = Field(8, ge=2, le=4096)
    """Samples per update, over all workers."""
    epochs: int = Field(10, ge=0)
    """Passes over the samples."""
    min_updates: int = Field(1, ge=1)
    """A floor, since the epochs of a rare class are too short to learn it."""
    max_updates: int | None = Field(None, ge=1)
    """A ceiling, which wins over `epochs` and `min_updates`."""

    def updates(self, sample_count: int) -> int:
        wanted = max(math.ceil(self.epochs * sample_count / self.batch_size), self.min_updates)
        return min(wanted, self.max_updates or wanted)

    def rate(self, update: int, updates: int) -> float:
        done = update / updates
        if self.decay == "poly":
            return float(self.lr * (1 - done) ** POLYNOMIAL_POWER)
        if self.decay == "steps":
            return self.lr * 0.1 ** sum(done >= milestone for milestone in self.milestones)
        if self.decay == "constant":
            return self.lr
        warm_up = min(1.0, (update + 1) / (WARM_UP_SHARE * updates))
        cooled = max(0.0, done - WARM_UP_SHARE) / (1 - WARM_UP_SHARE)
        return self.lr * warm_up * (1 + math.cos(math.pi * cooled)) / 2


@lru_cache(maxsize=8)
def _shuffled(seed: int, epoch: int, sample_count: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch, 1]).permutation(sample_count)


def batch_indices(seed: int, update: int, batch_size: int, sample_count: int) -> NDArray[np.int64]:
    """A full batch from an endless run of shuffled epochs. It needs no state to resume."""
    positions = range(update * batch_size, (update + 1) * batch_size)
    epochs_and_offsets = (divmod(position, sample_count) for position in positions)
    return np.array([_shuffled(seed, epoch, sample_count)[at] for epoch, at in epochs_and_offsets])
