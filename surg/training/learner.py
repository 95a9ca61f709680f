"""What the training loop asks of anything that it trains."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from surg.engine.pruner import Pruner
from surg.progress import ReportProgress, ignore_progress
from surg.training.device import Precision

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class ParameterGroup:
    parameters: list[nn.Parameter]
    lr_scale: float = 1.0
    weight_decay: bool = True


@dataclass(frozen=True, kw_only=True)
class TrainingContext:
    """Where a training runs, as opposed to what it trains."""

    seed: int
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    precision: Precision = "float32"
    label: str = "training"
    report: ReportProgress = ignore_progress
    checkpoint: Path | None = None  # written now and then, and resumed from if it exists
    checkpoint_saved: Callable[[], None] = lambda: None
    pruner: Pruner | None = None


class Learner(nn.Module, ABC):
    """A model with its data and loss. Its `state_dict` is all that a resumed training needs."""

    sample_count: int
    sample_weights: NDArray[np.float64] | None = None  # probabilities; None shuffles evenly
    # Whether `losses` and `after_backward` keep one shape and never read a value on the host,
    # so that a GPU can replay them as a CUDA graph.
    replayable = True
    keep_best = False  # end with the epoch that `validate` scores highest, instead of the last

    @abstractmethod
    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        """Tensors on any device, each with one row per index."""

    @abstractmethod
    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Weighted scalar terms; the loop minimises their sum, and records each."""

    def parameter_groups(self) -> list[ParameterGroup]:
        return [ParameterGroup(list(self.parameters()))]

    def after_backward(self) -> None:
        """Read or edit the gradients before the optimiser steps."""

    def validate(self) -> float | None:
        """A score to maximise. A learner without one is neither pruned nor rolled back."""
        return None
