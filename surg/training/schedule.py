"""The settings of a training, its learning-rate schedule, and the order of its samples."""

import math
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from surg.settings import Settings

WARM_UP_FRACTION = 0.15
POLYNOMIAL_POWER = 0.9


class Schedule(Settings):
    optimizer: Literal["adamw", "muon", "sgd"] = "adamw"
    """AdamW; Muon for weight matrices and AdamW for the rest; or SGD with Nesterov momentum 0.9."""
    lr: float = Field(1e-3, gt=0)
    """The peak learning rate."""
    decay: Literal["one_cycle", "poly", "steps", "constant"] = "one_cycle"
    """Warm-up then cosine; polynomial with power 0.9; tenfold drops at `milestones`; or none."""
    milestones: tuple[float, ...] = (0.6, 0.8)
    """Fractions of the training after which `steps` drops the learning rate."""
    weight_decay: float = Field(1e-4, ge=0)
    """Weight decay: decoupled with AdamW and Muon, and an L2 penalty with SGD."""
    batch_size: int = Field(8, ge=2, le=4096)
    """Samples per update, over all workers."""
    epochs: int = Field(10, ge=0)
    """Passes over the samples."""
    min_updates: int = Field(1, ge=1)
    """The fewest updates to train for. A rare class's epochs are too short to learn it."""
    max_updates: int | None = Field(None, ge=1)
    """The most updates to train for. It overrides `epochs` and `min_updates`."""

    def update_count(self, sample_count: int) -> int:
        """Return how many updates a training on this many samples takes."""
        count = math.ceil(self.epochs * sample_count / self.batch_size)
        count = max(count, self.min_updates)
        return count if self.max_updates is None else min(count, self.max_updates)

    def learning_rate(self, update: int, update_count: int) -> float:
        """Return the learning rate of an update, counted from 0."""
        progress = update / update_count
        if self.decay == "poly":
            return float(self.lr * (1 - progress) ** POLYNOMIAL_POWER)
        if self.decay == "steps":
            drop_count = sum(progress >= milestone for milestone in self.milestones)
            return self.lr * 0.1**drop_count
        if self.decay == "constant":
            return self.lr
        warm_up = min(1.0, (update + 1) / (WARM_UP_FRACTION * update_count))
        cosine_progress = max(0.0, progress - WARM_UP_FRACTION) / (1 - WARM_UP_FRACTION)
        return self.lr * warm_up * (1 + math.cos(math.pi * cosine_progress)) / 2


@lru_cache(maxsize=8)
def _epoch_order(seed: int, epoch: int, sample_count: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch, 1]).permutation(sample_count)


def batch_indices(seed: int, update: int, batch_size: int, sample_count: int) -> NDArray[np.int64]:
    """Return the indices of an update's samples.

    Batches are cut from an endless sequence of shuffled epochs, so each is full, and resuming
    needs no sampler state.
    """
    indices = []
    for position in range(update * batch_size, (update + 1) * batch_size):
        epoch, offset = divmod(position, sample_count)
        indices.append(_epoch_order(seed, epoch, sample_count)[offset])
    return np.array(indices)
