"""Retrains the head on the blended set, from the cached features of a frozen backbone."""

from collections.abc import Callable, Sequence
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from surg.continual.batches import maps_in, named_maps
from surg.continual.schedule import HeadSchedule
from surg.continual.trainer import freeze_norm_statistics, head_parameter_groups
from surg.data.store.dataset import IGNORE
from surg.models.network import Decoder, Output, SegmentationModel
from surg.rebalance.cdl import binary_cross_entropy, contrastive
from surg.rebalance.compose import CHUNK_SIZE, Composites
from surg.settings import AddedLater
from surg.training.cpu_tuning import speed_up_depthwise
from surg.training.device import Precision, autocast
from surg.training.feature_cache import Chunk
from surg.training.learner import Batch, Learner, ParameterGroup, TrainingContext
from surg.training.losses.cross_entropy import cross_entropy
from surg.training.losses.dice import soft_dice
from surg.training.stored_features import STORED_TYPE

CHUNK_FIELDS = ("labels", "coverage", "class_ids")  # followed by the feature maps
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
    """Compute the loss on one random pixel per feature cell, instead of upsampling the logits."""
    ignore_leftovers: Annotated[bool, AddedLater] = False
    """Leave out of the loss what the incremental model takes for an instrument in a background."""
    calibration: float | None = Field(None, ge=0, le=1)
    """Refit the classifier's biases: 1 for the real class shares, 0 for the blended set's."""

    def effective(self, *, pairs: bool) -> "RebalanceSchedule":
        """Reset the settings that have no effect, so that equal trainings share a cache key.

        `pairs` says whether a composite has at least two pastes, as the contrastive term needs.
        """
        unused: dict[str, object] = {}
        if not (pairs and self.alpha):
            unused |= {"alpha": 0.0, "margin": 0.0}
        if not self.beta:
            unused["bce"] = False
        return self.model_copy(update=unused)


@torch.no_grad()
def encode_composites(
    model: SegmentationModel, composites: Composites, precision: Precision
) -> Chunk:
    """Run the backbone on a chunk, and return what training needs, in the order of CHUNK_FIELDS.

    The feature maps are samples × height × width × channels.
    """
    with autocast(composites.images.device, precision):
        maps = model.head.used_maps(model.backbone(composites.images))
    paste_count = composites.class_ids.shape[1]
    paste_numbers = torch.arange(1, paste_count + 1, device=maps[0].device)
    # samples × pastes × height × width
    coverage = (composites.pastes[:, None] == paste_numbers[:, None, None]).float()
    if paste_count:  # replay pastes nothing, and pooling rejects an empty tensor
        height, width = maps[0].shape[2:]
        coverage = F.adaptive_avg_pool2d(coverage, (height, width))
    maps = [feature_map.permute(0, 2, 3, 1).contiguous() for feature_map in maps]
    if model.backbone.spec.frozen:  # its maps are rounded to this type anyway
        maps = [feature_map.to(STORED_TYPE) for feature_map in maps]
    return composites.labels, coverage, composites.class_ids, *maps


def field_names(chunk: Chunk) -> list[str]:
    """Return the name that each of a chunk's tensors has in a batch."""
    return [*CHUNK_FIELDS, *named_maps(chunk[len(CHUNK_FIELDS) :])]


def subsample_labels(labels: Tensor, size: Sequence[int], rng: np.random.Generator) -> Tensor:
    """Shrink label maps to `size` (height, width), reading every cell at the same random offset."""
    for axis, cell_count in enumerate(size, 1):
        length = labels.shape[axis]
        offset = int(rng.integers(length))
        indices = (torch.arange(cell_count, device=labels.device) * length + offset) // cell_count
        labels = labels.index_select(axis, indices)
    return labels


class RebalanceLearner(Learner):
    """Trains a head with the Class Desensitization Loss, on chunks of encoded composites."""

    channel_of_class: Tensor

    def __init__(
        self,
        head: Decoder,
        chunks: Sequence[Chunk],
        sample_count: int,
        channels: Sequence[int],
        schedule: RebalanceSchedule,
        validate: Callable[[], float | None] = lambda: None,
    ) -> None:
        super().__init__()
        self._validate = validate
        speed_up_depthwise(head)
        self.head = head
        self.sample_count = sample_count
        self._chunks = chunks
        self._schedule = schedule
        channel_of_class = torch.full((IGNORE + 1,), IGNORE)
        channel_of_class[list(channels)] = torch.arange(len(channels))
        self.register_buffer("channel_of_class", channel_of_class, persistent=False)

    def validate(self) -> float | None:
        return self._validate()

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        locations = [divmod(index, CHUNK_SIZE) for index in indices.tolist()]
        device = self.channel_of_class.device
        batch = {}
        for field, name in enumerate(field_names(self._chunks[0])):
            samples = [self._chunks[chunk][field][row].to(device) for chunk, row in locations]
            batch[name] = torch.stack(samples)
        if self._schedule.coarse_loss:
            batch["labels"] = subsample_labels(batch["labels"], maps_in(batch)[0].shape[1:3], rng)
        return batch

    def _forward(self, batch: Batch) -> tuple[Output, Tensor]:
        """Return the head's output, and the labels as channel numbers."""
        labels = self.channel_of_class[batch["labels"].long()]
        features = [stored.permute(0, 3, 1, 2) for stored in maps_in(batch)]
        if features[0].dtype == STORED_TYPE:
            features = [feature_map.float() for feature_map in features]
        return self.head(features, labels.shape[1:]), labels

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        schedule = self._schedule
        output, labels = self._forward(batch)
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
    def labelled_logits(self, context: TrainingContext) -> tuple[Tensor, Tensor]:
        """Return the logits (pixels × channels) and labels of the first samples, to calibrate."""
        rng = np.random.default_rng(context.seed)
        indices = np.arange(min(self.sample_count, CALIBRATION_SAMPLES))
        all_logits, all_labels = [], []
        for start in range(0, len(indices), CHUNK_SIZE):
            with autocast(context.device, context.precision):
                batch = self.batch(indices[start : start + CHUNK_SIZE], rng)
                output, labels = self._forward(batch)
            labels = subsample_labels(labels, output.coarse_logits.shape[2:], rng)
            valid = labels != IGNORE
            all_logits.append(output.coarse_logits.permute(0, 2, 3, 1)[valid])
            all_labels.append(labels[valid])
        return torch.cat(all_logits), torch.cat(all_labels)

    def parameter_groups(self) -> list[ParameterGroup]:
        return head_parameter_groups(self.head, self._schedule)

    def train(self, mode: bool = True) -> "RebalanceLearner":
        super().train(mode)
        if self._schedule.freeze_norm:
            freeze_norm_statistics(self.head)
        return self
