"""EWF (Xiao et al. 2023): after each step, interpolate between the old and the new weights."""

import math

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.utils import parametrize

from surg.continual.methods._wrapper import WrapperMethod
from surg.models.network import SegmentationModel

CLASSIFIER_PARAMETERS = ("weight", "bias")


class FrozenRows(nn.Module):
    """A parametrisation that freezes a tensor's first rows.

    Zeroing their gradient would not do, since weight decay would still change them.
    """

    rows: Tensor

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.register_buffer("rows", rows.detach().clone())

    def forward(self, tensor: Tensor) -> Tensor:
        return torch.cat([self.rows, tensor[len(self.rows) :]])


@torch.no_grad()
def fuse_endpoints(trained: nn.Module, previous: nn.Module, share: float) -> None:
    """Keep only `share` of the change from `previous` to `trained`, in place.

    This covers weights and batch-norm statistics. The classifier's new rows stay as trained.
    """
    trained_state = trained.state_dict()
    for name, before in previous.state_dict().items():
        if before.is_floating_point():
            after = trained_state[name][: len(before)]
            after.copy_(before.lerp(after, share))


class EWF(WrapperMethod):
    class Config(WrapperMethod.Config):
        share: float | None = Field(None, ge=0, le=1)
        """The fraction of the step's change to keep. By default √(new classes / all channels)."""

    version = WrapperMethod.version + 1
    config: Config

    def prepare(self) -> None:
        """Freeze the classifier's old rows."""
        super().prepare()
        classifier = self.lesson.student.head.classifier
        for name in CLASSIFIER_PARAMETERS:
            rows = getattr(classifier, name)[: self.lesson.step.old_channel_count]
            parametrize.register_parametrization(classifier, name, FrozenRows(rows))

    def finish(self) -> SegmentationModel:
        assert self.lesson.teacher is not None
        model = super().finish()
        for name in CLASSIFIER_PARAMETERS:
            parametrize.remove_parametrizations(model.head.classifier, name)
        share = self.config.share
        if share is None:
            share = math.sqrt(self.lesson.new_fraction)
        fuse_endpoints(model, self.lesson.teacher, share)
        return model


METHOD = EWF
