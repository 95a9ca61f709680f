"""EWF (Xiao et al. 2023): after each step, move only part of the way from the previous weights."""

import math

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.utils import parametrize

from surg.continual.methods._layered import Layered
from surg.models.deeplab import DeepLab

CLASSIFIER_TENSORS = ("weight", "bias")


class FrozenRows(nn.Module):
    """Pins a tensor's first rows. Zeroing their gradient would leave them to weight decay."""

    rows: Tensor

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.register_buffer("rows", rows.detach().clone())

    def forward(self, tensor: Tensor) -> Tensor:
        return torch.cat([self.rows, tensor[len(self.rows) :]])


@torch.no_grad()
def fuse_endpoints(trained: nn.Module, previous: nn.Module, share: float) -> None:
    """Keep `share` of the change in weights and norm statistics. Rows that are new stay."""
    now = trained.state_dict()
    for name, before in previous.state_dict().items():
        if before.is_floating_point():
            shared = now[name][: len(before)]
            shared.copy_(before.lerp(shared, share))


class EWF(Layered):
    class Config(Layered.Config):
        share: float | None = Field(None, ge=0, le=1)
        """How much of the step's change is kept. By default √(new classes / all channels)."""

    version = Layered.version + 1
    config: Config

    def prepare(self) -> None:
        super().prepare()
        classifier = self.lesson.student.head.classifier
        for name in CLASSIFIER_TENSORS:
            rows = getattr(classifier, name)[: self.lesson.step.old_channel_count]
            parametrize.register_parametrization(classifier, name, FrozenRows(rows))

    def finish(self) -> DeepLab:
        assert self.lesson.teacher is not None
        model = super().finish()
        for name in CLASSIFIER_TENSORS:
            parametrize.remove_parametrizations(model.head.classifier, name)
        share = math.sqrt(self.lesson.new_share) if self.config.share is None else self.config.share
        fuse_endpoints(model, self.lesson.teacher, share)
        return model


METHOD = EWF
