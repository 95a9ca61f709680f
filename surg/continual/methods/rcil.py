"""RCIL (Zhang et al. 2022): a frozen and a trainable branch, and distillation of pooled maps."""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from surg.continual.branches import ParallelBranches
from surg.continual.methods.mib import MiB
from surg.continual.pod import PodHooks, PodSettings, mean_l2_norm
from surg.errors import UnsuitableModelError
from surg.models.network import Output, SegmentationModel
from surg.models.settings import Architecture
from surg.models.weights import Weights
from surg.training.losses.cross_entropy import cross_entropy

POOLING_WINDOWS = (4, 8, 12, 16, 20, 24)


def _pooling_matrix(side: int, window: int, like: Tensor) -> Tensor:
    """Return the matrix (side + 1 × side) that average-pools one axis.

    The stride is 1, and the axis is padded with half a window of zeros.
    """
    positions = torch.arange(side + 1, device=like.device)
    offsets = positions[:side] - positions[:, None] + window // 2
    in_window = (offsets >= 0) & (offsets < window)
    return in_window.to(like.dtype) / window


def spatial_distance(difference: Tensor) -> Tensor:
    """Return the L2 norm of a difference of maps after average pooling, averaged over windows."""
    difference = difference.contiguous()
    height, width = difference.shape[2:]
    norms = []
    for window in POOLING_WINDOWS:
        # Two products do what `avg_pool2d` would, at a cost that does not grow with the window.
        pool_height = _pooling_matrix(height, window, difference)
        pool_width = _pooling_matrix(width, window, difference)
        norms.append(mean_l2_norm(pool_height @ (difference @ pool_width.T)))
    return torch.stack(norms).mean()


def channel_distance(difference: Tensor) -> Tensor:
    """Return the L2 norm of a difference of maps after averaging each three adjacent channels."""
    padded = F.pad(difference, (0, 0, 0, 0, 1, 1))
    return mean_l2_norm(padded[:, :-2] + difference + padded[:, 2:]) / 3


class RCIL(MiB):
    class Config(MiB.Config, PodSettings):
        distillation: float = Field(100.0, ge=0)
        """Weight of the unbiased distillation."""

    version = MiB.version + 1
    base_method = "rcil"  # both branches train from the start
    incremental_only_options = tuple(Config.model_fields)
    config: Config

    @classmethod
    def check_architecture(cls, architecture: Architecture) -> None:
        if architecture.frozen or architecture.decoder != "deeplab":
            raise UnsuitableModelError(
                "incremental.method: rcil rewrites the convolutions of a trained encoder and of "
                "DeepLab's ASPP. Set model.frozen=false and model.decoder=deeplab, or choose "
                "another method."
            )

    def prepare(self) -> None:
        self._branches = ParallelBranches(self.lesson.student)
        if self.lesson.teacher is not None:
            super().prepare()
            # The previous model was saved folded, so its convolutions are the frozen branch.
            self._branches.freeze_first()
            self._branches.second_branches.load_state_dict(self.lesson.carried)
            self._hooks = PodHooks(self.lesson)

    def losses(self, student: Output, teacher: Output | None, labels: Tensor) -> dict[str, Tensor]:
        if teacher is None:
            return {"cross_entropy": cross_entropy(student.logits, labels)}
        differences = self._hooks.differences(student, teacher)
        without_logits = differences[:-1]
        new_fraction = self.lesson.new_fraction
        return super().losses(student, teacher, labels) | {
            "spatial": self.config.pod_loss(spatial_distance, differences, new_fraction),
            "channel": self.config.pod_loss(channel_distance, without_logits, new_fraction),
        }

    def finish(self) -> SegmentationModel:
        if self.lesson.teacher is not None:
            self._hooks.remove()
        self._branches.fold(self.lesson.survey(self.lesson.student))
        return self.lesson.student

    def carry(self) -> Weights:
        """Return the trainable branches, from which the next step continues."""
        return self._branches.second_branches.state_dict()


METHOD = RCIL
