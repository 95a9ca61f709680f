"""Retraining the head on a frozen backbone's features of the blended set."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from surg.continual.deeplab import Backbone, Head
from surg.continual.losses import cross_entropy
from surg.continual.trainer import HeadSchedule, freeze_norm_statistics, head_groups
from surg.data.store import IGNORE
from surg.rebalance.cdl import binary_cross_entropy, contrastive
from surg.rebalance.compose import CHUNK, Composites
from surg.training.device import Precision, autocast
from surg.training.features import Chunk
from surg.training.learner import Batch, Learner, ParameterGroup

CHUNK_FIELDS = ("fine", "coarse", "labels", "coverage", "class_ids")


class RebalanceSchedule(HeadSchedule):
    alpha: float = Field(1.0, ge=0)
    """α: weight of the contrastive term."""
    beta: float = Field(1.0, ge=0)
    """β: weight of the cross-entropy terms."""
    margin: float = Field(1.0, ge=0, le=4)
    """m: the squared distance beyond which different classes stop repelling."""
    bce: bool = True
    """Add sigmoid cross-entropy. Off, with α = 0, the loss is plain cross-entropy."""


@torch.no_grad()
def encode(backbone: Backbone, composites: Composites, precision: Precision) -> Chunk:
    """All that training needs of a chunk, in the order of CHUNK_FIELDS, with channels last."""
    with autocast(composites.images.device, precision):
        fine, *_, coarse = backbone(composites.images)
    numbers = torch.arange(1, composites.class_ids.shape[1] + 1, device=fine.device)
    shown = (composites.pastes[:, None] == numbers[:, None, None]).float()
    coverage = F.adaptive_avg_pool2d(shown, fine.shape[2:])
    maps = (maps.permute(0, 2, 3, 1).contiguous() for maps in (fine, coarse))
    return (*maps, composites.labels(), coverage, composites.class_ids)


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
        self.head, self.sample_count = head, sample_count
        self._chunks, self._schedule = chunks, schedule
        channel_of = torch.full((IGNORE + 1,), IGNORE)
        channel_of[list(channels)] = torch.arange(len(channels))
        self.register_buffer("channel_of", channel_of, persistent=False)

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        places = [divmod(index, CHUNK) for index in indices.tolist()]
        device = self.channel_of.device
        return {
            name: torch.stack([self._chunks[chunk][field][at].to(device) for chunk, at in places])
            for field, name in enumerate(CHUNK_FIELDS)
        }

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        schedule, labels = self._schedule, self.channel_of[batch["labels"].long()]
        stages = [batch[name].permute(0, 3, 1, 2) for name in ("fine", "coarse")]
        output = self.head(stages, labels.shape[1:])
        with torch.autocast(labels.device.type, enabled=False):
            losses = {"cross_entropy": schedule.beta * cross_entropy(output.logits, labels)}
            if schedule.bce:
                losses["bce"] = schedule.beta * binary_cross_entropy(output.logits, labels)
            if schedule.alpha:
                losses["contrastive"] = schedule.alpha * contrastive(
                    output.features, batch["coverage"], batch["class_ids"], schedule.margin
                )
        return losses

    def parameter_groups(self) -> list[ParameterGroup]:
        return head_groups(self.head, self._schedule)

    def train(self, mode: bool = True) -> "RebalanceLearner":
        super().train(mode)
        if self._schedule.freeze_norm:
            freeze_norm_statistics(self.head)
        return self
