"""RCIL (Zhang et al. 2022): a frozen branch remembers while a parallel one learns."""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from surg.continual.branches import Branching
from surg.continual.losses import cross_entropy
from surg.continual.methods.mib import MiB
from surg.continual.pod import MapGaps, PodSettings, mean_length
from surg.models.deeplab import DeepLab, Output
from surg.models.weights import Weights

WINDOWS = (4, 8, 12, 16, 20, 24)


def _window_means(side: int, window: int, like: Tensor) -> Tensor:
    """Average pooling along one side, with stride 1 and half a window of zeros, as a matrix."""
    places = torch.arange(side + 1, device=like.device)
    offsets = places[:side] - places[:, None] + window // 2
    return ((offsets >= 0) & (offsets < window)).to(like.dtype) / window


def spatial_distance(gap: Tensor) -> Tensor:
    # Two products do what `avg_pool2d` would, at a cost that does not grow with the window.
    gap, (height, width) = gap.contiguous(), gap.shape[2:]
    pooled = (
        _window_means(height, window, gap) @ (gap @ _window_means(width, window, gap).T)
        for window in WINDOWS
    )
    return torch.stack([mean_length(maps) for maps in pooled]).mean()


def channel_distance(gap: Tensor) -> Tensor:
    padded = F.pad(gap, (0, 0, 0, 0, 1, 1))
    return mean_length(padded[:, :-2] + gap + padded[:, 2:]) / 3


class RCIL(MiB):
    class Config(MiB.Config, PodSettings):
        distillation: float = Field(100.0, ge=0)
        """Weight of the unbiased distillation."""

    version = MiB.version + 1
    base_method = "rcil"  # both branches train from the start
    config: Config

    def prepare(self) -> None:
        self._branching = Branching(self.lesson.student)
        if self.lesson.teacher is not None:
            super().prepare()
            # The previous model was saved folded, so its convolutions are the frozen branch.
            self._branching.freeze_first()
            self._branching.second_branches.load_state_dict(self.lesson.carried)
            self._gaps = MapGaps(self.lesson)

    def losses(self, student: Output, teacher: Output | None, labels: Tensor) -> dict[str, Tensor]:
        if teacher is None:
            return {"cross_entropy": cross_entropy(student.logits, labels)}
        gaps, new_share = self._gaps(student, teacher), self.lesson.new_share
        return super().losses(student, teacher, labels) | {
            "spatial": self.config.weighted_mean(spatial_distance, gaps, new_share),
            "channel": self.config.weighted_mean(channel_distance, gaps[:-1], new_share),
        }

    def finish(self) -> DeepLab:
        if self.lesson.teacher is not None:
            self._gaps.close()
        self._branching.fold(self.lesson.survey(self.lesson.student))
        return self.lesson.student

    def carry(self) -> Weights:
        return self._branching.second_branches.state_dict()


METHOD = RCIL
