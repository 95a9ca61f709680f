"""Retraining the head on a frozen backbone's features of the blended set."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from surg.continual.losses import cross_entropy
from surg.continual.schedule import HeadSchedule
from surg.continual.trainer import freeze_norm_statistics, head_groups
from surg.data.store.dataset import IGNORE
from surg.models.deeplab import Backbone, Head, Output
from surg.rebalance.cdl import binary_cross_entropy, contrastive, soft_dice
from surg.rebalance.compose import CHUNK, Composites
from surg.training.cpu_tuning import speed_up_depthwise
from surg.training.device import Precision, autocast
from surg.training.features import Chunk
from surg.training.learner import Batch, Learner, ParameterGroup, TrainingContext

CHUNK_FIELDS = ("fine", "coarse", "labels", "coverage", "class_ids")
CALIBRATION_SAMPLES = 128


class RebalanceSchedule(HeadSchedule):
    alpha: float = Field(1.0, ge=0)
    """α: weight of the contrastive term."""
    beta: float = Field(1.0, ge=0)
    """β: weight of the cross-entropy terms."""
    margin: float = Field(1.0, ge=0, le=4)
    """m: the squared distance beyond which different classes stop repelling."""
    bce: bool = True
    """Add sigmoid cross-entropy to the softmax one."""
    dice: float = Field(0.0, ge=0)
    """Weight of a soft Dice loss, which the paper does not have."""
    coarse_loss: bool = False
    """Score one random pixel of each feature cell, instead of enlarging the logits."""
    calibration: float | None = Field(None, ge=0, le=1)
    """Refit the classifier's biases: 1 for the real class shares, 0 for the blended set's."""

    def effective(self, *, pairs: bool) -> "RebalanceSchedule":
        """Spelt one way. `pairs` says whether composites have two pastes to contrast."""
        unused: dict[str, object] = {} if pairs and self.alpha else {"alpha": 0.0, "margin": 0.0}
        return self.model_copy(update=unused | ({} if self.beta else {"bce": False}))


@torch.no_grad()
def encode(backbone: Backbone, composites: Composites, precision: Precision) -> Chunk:
    """All that training needs of a chunk, in the order of CHUNK_FIELDS, with channels last."""
    with autocast(composites.images.device, precision):
        fine, *_, coarse = backbone(composites.images)
    numbers = torch.arange(1, composites.class_ids.shape[1] + 1, device=fine.device)
    shown = (composites.pastes[:, None] == numbers[:, None, None]).float()
    # Replay pastes nothing, and pooling refuses an empty tensor.
    coverage = F.adaptive_avg_pool2d(shown, fine.shape[2:]) if len(numbers) else shown
    maps = (maps.permute(0, 2, 3, 1).contiguous() for maps in (fine, coarse))
    return (*maps, composites.labels, coverage, composites.class_ids)


def pixel_per_cell(labels: Tensor, cells: Sequence[int], rng: np.random.Generator) -> Tensor:
    """Shrink label maps to `cells` (height, width), reading each cell at one random offset."""
    for axis, count in enumerate(cells, 1):
        side = labels.shape[axis]
        offset = int(rng.integers(side))
        places = (torch.arange(count, device=labels.device) * side + offset) // count
        labels = labels.index_select(axis, places)
    return labels


class RebalanceLearner(Learner):
    channel_of: Tensor

    def __init__(
        self,
        head: Head,
        chunks: Sequence[Chunk],
        sample_count: int,
        channels: Sequence[int],
        schedule: RebalanceSchedule,
    ) -> None:
        super().__init__()
        speed_up_depthwise(head)
        self.head, self.sample_count = head, sample_count
        self._chunks, self._schedule = chunks, schedule
        channel_of = torch.full((IGNORE + 1,), IGNORE)
        channel_of[list(channels)] = torch.arange(len(channels))
        self.register_buffer("channel_of", channel_of, persistent=False)

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        places = [divmod(index, CHUNK) for index in indices.tolist()]
        device = self.channel_of.device
        batch = {
            name: torch.stack([self._chunks[chunk][field][at].to(device) for chunk, at in places])
            for field, name in enumerate(CHUNK_FIELDS)
        }
        if self._schedule.coarse_loss:
            batch["labels"] = pixel_per_cell(batch["labels"], batch["fine"].shape[1:3], rng)
        return batch

    def _forward(self, batch: Batch) -> tuple[Output, Tensor]:
        labels = self.channel_of[batch["labels"].long()]
        stages = [batch[name].permute(0, 3, 1, 2) for name in ("fine", "coarse")]
        return self.head(stages, labels.shape[1:]), labels

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        schedule, (output, labels) = self._schedule, self._forward(batch)
        with torch.autocast(labels.device.type, enabled=False):
            losses = {"cross_entropy": schedule.beta * cross_entropy(output.logits, labels)}
            if schedule.bce:
                losses["bce"] = schedule.beta * binary_cross_entropy(output.logits, labels)
            if schedule.dice:
                losses["dice"] = schedule.dice * soft_dice(output.logits, labels)
            if schedule.alpha:
                losses["contrastive"] = schedule.alpha * contrastive(
                    output.features, batch["coverage"], batch["class_ids"], schedule.margin
                )
        return losses

    @torch.no_grad()
    def labelled_logits(self, session: TrainingContext) -> tuple[Tensor, Tensor]:
        """For calibration: logits (pixels × channels) and labels from the first samples."""
        rng, logits, labels = np.random.default_rng(session.seed), [], []
        samples = np.arange(min(self.sample_count, CALIBRATION_SAMPLES))
        for indices in np.split(samples, range(CHUNK, len(samples), CHUNK)):
            with autocast(session.device, session.precision):
                output, truth = self._forward(self.batch(indices, rng))
            truth = pixel_per_cell(truth, output.coarse_logits.shape[2:], rng)
            logits.append(output.coarse_logits.permute(0, 2, 3, 1)[truth != IGNORE])
            labels.append(truth[truth != IGNORE])
        return torch.cat(logits), torch.cat(labels)

    def parameter_groups(self) -> list[ParameterGroup]:
        return head_groups(self.head, self._schedule)

    def train(self, mode: bool = True) -> "RebalanceLearner":
        super().train(mode)
        if self._schedule.freeze_norm:
            freeze_norm_statistics(self.head)
        return self
