"""The interface between the training loop and the models that it trains."""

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
    """Parameters that share their optimiser settings."""

    parameters: list[nn.Parameter]
    lr_scale: float = 1.0  # times the schedule's learning rate
    weight_decay: bool = True
    is_classifier: bool = False  # Muon is for hidden layers only


@dataclass(frozen=True, kw_only=True)
class TrainingContext:
    """How a training is run: its seed, device, progress reports, checkpoint and pruner."""

    seed: int
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    precision: Precision = "float32"
    label: str = "training"  # its name in progress reports and errors
    report: ReportProgress = ignore_progress
    checkpoint: Path | None = None  # written periodically, and resumed from if it exists
    checkpoint_saved: Callable[[], None] = lambda: None
    pruner: Pruner | None = None


class Learner(nn.Module, ABC):
    """A model with its data and loss. Its `state_dict` is all that a resumed training needs."""

    sample_count: int
    # Each sample's probability of being drawn. With None, samples come in shuffled epochs.
    sample_weights: NDArray[np.float64] | None = None
    # Whether a GPU can replay an update as a CUDA graph. For that, `losses` and `after_backward`
    # must use fixed shapes, and never read a tensor's value on the host.
    replayable = True
    keep_best = False  # end with the epoch that `validate` scores highest, instead of the last

    @abstractmethod
    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        """Return these samples as tensors on any device, each with one row per index."""

    @abstractmethod
    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return weighted scalar losses. The loop minimises their sum, and logs each one."""

    def parameter_groups(self) -> list[ParameterGroup]:
        return [ParameterGroup(list(self.parameters()))]

    def after_backward(self) -> None:
        """Read or edit the gradients before the optimiser steps."""

    def after_update(self) -> None:
        """Read the weights after the optimiser has stepped."""

    def validate(self) -> float | None:
        """Return a score to maximise, or None. Pruning and `keep_best` need a score."""
        return None
