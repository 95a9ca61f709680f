"""Ridge regression on fixed random features of a frozen encoder's patches, in closed form.

Each step adds its patches to the earlier steps' sums, and solves for the whole classifier again.
It has no losses and no updates, so its stages call `fit_step` instead of the training loop.
"""

from collections.abc import Callable
from itertools import batched

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from surg.continual.method import Method
from surg.continual.protocol import Step
from surg.continual.ridge_sums import RidgeSums
from surg.data.store.dataset import IGNORE
from surg.data.store.frames import Frames, Pixels, Rows
from surg.errors import UnsuitableModelError
from surg.models.build import grow_classifier
from surg.models.decoders.mlp import MLPDecoder
from surg.models.settings import Architecture
from surg.models.weights import Weights
from surg.settings import Settings
from surg.training.device import float32_inference
from surg.training.learner import TrainingContext

FRAMES_PER_CHUNK = 16
# The regression estimates probabilities. Scaled, their softmax suits post-processing's thresholds.
LOGIT_SCALE = 8.0


class Ridge(Method):
    class Config(Settings):
        features: int = Field(2048, ge=4, le=8192)
        """The number of random ReLU features of each patch."""
        penalty: float = Field(0.003, gt=0)
        """Weight of the squared classifier weights, relative to the mean squared error."""
        balance: float = Field(0.7, ge=0, le=1)
        """A patch's weight falls with its class's patch count to this power. 1 balances fully."""
        background: float = Field(0.1, gt=0, le=1)
        """The share of the patches without a new class that is sampled. They count for all."""
        pseudo_labels: bool = True
        """Let the previous model label the old classes in a step's frames."""

    @classmethod
    def check_architecture(cls, architecture: Architecture) -> None:
        if not architecture.frozen:
            raise UnsuitableModelError(
                "incremental.method: ridge fits a classifier on a frozen encoder's features. "
                "Set model.frozen=true, or choose another method."
            )


def fit_step(
    head: MLPDecoder,
    carried: Weights,
    *,
    config: Ridge.Config,
    step: Step,
    frames: Frames,
    stored_maps: Callable[[Rows], list[Tensor]],
    context: TrainingContext,
) -> Weights:
    """Fit the head's classifier in place, and return the sums for the next step.

    `head` and `carried` are the previous step's. At the base step, they are random and empty.
    """
    rows = step.training_rows(frames)
    sums = RidgeSums(head.spec.channels, len(step.channels), context.device)
    if step.old:
        sums.restore(carried)

    with float32_inference():
        done = 0
        for chunk in batched(rows, FRAMES_PER_CHUNK):
            samples = [
                _sample_patches(head, row, config, step, frames, stored_maps) for row in chunk
            ]
            vectors, targets, weights = (
                torch.cat(part).to(context.device) for part in zip(*samples, strict=True)
            )
            features = head.hidden_features(vectors)  # patches × features
            if step.old and config.pseudo_labels:
                old_logits = head.classifier(features[..., None, None]).flatten(1)
                targets = _relabel_background(targets, old_logits.argmax(1))
            sums.add(features, targets, weights)
            done += len(chunk)
            context.report(context.label, done, len(rows))

        weight, bias = sums.solve(config.penalty, config.balance)
        grow_classifier(head, len(step.channels))
        solution = {"weight": LOGIT_SCALE * weight[..., None, None], "bias": LOGIT_SCALE * bias}
        head.classifier.load_state_dict(solution)
    return sums.tensors()


def _sample_patches(
    head: MLPDecoder,
    row: int,
    config: Ridge.Config,
    step: Step,
    frames: Frames,
    stored_maps: Callable[[Rows], list[Tensor]],
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the vectors, targets and weights of a frame's labelled patches, and of some others.

    A target is the share of the patch's pixels in each channel. Ignored pixels lower its weight.
    """
    rows = np.array([row])
    (vectors,) = head.cell_vectors([stored.float() for stored in stored_maps(rows)])
    (labels,) = step.training_labels(frames.masks(rows))
    height, width = vectors.shape[:2]
    counts = _pixel_counts(labels, (height, width), len(step.channels))  # patches × channels
    valid_pixels = counts.sum(1)
    has_new_class = valid_pixels > counts[:, 0]

    # The draw depends on the frame alone, so the order of the steps does not change the sums.
    is_drawn = np.random.default_rng(row).random(len(counts)) < config.background
    chosen = (has_new_class | torch.from_numpy(is_drawn)) & (valid_pixels > 0)
    weights = valid_pixels * torch.where(has_new_class, 1, 1 / config.background)
    targets = counts[chosen] / valid_pixels[chosen, None]
    return vectors.flatten(0, 1)[chosen], targets, weights[chosen]


def _pixel_counts(labels: Pixels, grid: tuple[int, int], channel_count: int) -> Tensor:
    """Count each channel's pixels in each cell of a grid over the labels (cells × channels)."""
    height, width = labels.shape
    grid_height, grid_width = grid
    cell_rows = np.arange(height) * grid_height // height
    cell_columns = np.arange(width) * grid_width // width
    cells = cell_rows[:, None] * grid_width + cell_columns
    bins = (cells * channel_count + labels)[labels != IGNORE]
    counts = np.bincount(bins, minlength=grid_height * grid_width * channel_count)
    return torch.from_numpy(counts).view(-1, channel_count).float()


def _relabel_background(targets: Tensor, predicted: Tensor) -> Tensor:
    """Give each patch's share of background to the channel that the previous model predicts."""
    without_background = targets.clone()
    without_background[:, 0] = 0
    return without_background.scatter_add(1, predicted[:, None], targets[:, :1])


METHOD = Ridge
