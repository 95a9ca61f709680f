"""PLOP (Douillard et al. 2021): pseudo-labels for the background, and Local POD distillation."""

import math

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from surg.continual.method import Method
from surg.continual.methods.mib import share_background
from surg.continual.pod import HALVES, QUARTERS, WHOLE, MapGaps, PodSettings, mean_length, strips
from surg.data.store.dataset import IGNORE
from surg.models.deeplab import DeepLab, Output

BINS = 100


def uncertainty(teacher_logits: Tensor, channel_count: int) -> Tensor:
    """The teacher's entropy per pixel, scaled as in PLOP's code. The count is the student's."""
    old_count = teacher_logits.shape[1]
    logs = teacher_logits.log_softmax(1)
    return -(logs.exp() * logs).mean(1) / (math.log(old_count) * math.log(channel_count))


def histogram_medians(counts: Tensor) -> Tensor:
    """Of each row of equal bins on [0, 1], interpolated within its bin; 0 for an empty row."""
    counts = counts.double()
    below = counts.cumsum(1) - counts
    half = counts.sum(1, keepdim=True) / 2
    # How much of each bin lies below the median.
    return ((half - below) / counts.clamp(min=0.5)).clamp(0, 1).mean(1).float()


def pseudo_label_loss(logits: Tensor, labels: Tensor, guesses: Tensor, sure: Tensor) -> Tensor:
    """Background takes the teacher's guess where it is sure, and is ignored elsewhere.

    Each image counts by the share of its background that was accepted.
    """
    background = labels == 0
    targets = torch.where(background, torch.where(sure, guesses, IGNORE), labels)
    accepted = (background & sure).sum((1, 2)) / (background.sum((1, 2)) + 1e-6)
    per_pixel = F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="none")
    return (accepted * per_pixel.mean((1, 2))).mean()


def local_pod(gap: Tensor) -> Tensor:
    return mean_length(strips(gap, (WHOLE, HALVES, QUARTERS)))


class PLOP(Method):
    class Config(PodSettings):
        min_threshold: float = Field(0.001, ge=0, le=1)
        """The floor under each class's uncertainty threshold."""

    config: Config
    thresholds: Tensor

    def prepare(self) -> None:
        share_background(self.lesson.student.head.classifier, self.lesson.step.old_channel_count)
        medians = histogram_medians(self._uncertainty_counts())
        self.register_buffer("thresholds", medians.clamp(min=self.config.min_threshold))
        self._gaps = MapGaps(self.lesson)

    def _guess(self, teacher: Output) -> tuple[Tensor, Tensor]:
        doubt = uncertainty(teacher.logits, len(self.lesson.step.channels))
        return teacher.logits.max(1).indices, doubt  # `argmax` is far slower on a CPU

    def _uncertainty_counts(self) -> Tensor:
        """Old channels × bins, over background pixels."""
        assert self.lesson.teacher is not None
        cell_count = self.lesson.step.old_channel_count * BINS
        counts = torch.zeros(cell_count, dtype=torch.int64, device=self.lesson.session.device)
        for output, labels in self.lesson.survey(self.lesson.teacher):
            guesses, doubt = self._guess(output)
            cells = guesses * BINS + (doubt * BINS).long().clamp(0, BINS - 1)
            counts += cells[labels == 0].bincount(minlength=cell_count)
        return counts.view(-1, BINS)

    def losses(self, student: Output, teacher: Output | None, labels: Tensor) -> dict[str, Tensor]:
        assert teacher is not None
        guesses, doubt = self._guess(teacher)
        sure = doubt < self.thresholds[guesses]
        gaps = self._gaps(student, teacher)
        return {
            "cross_entropy": pseudo_label_loss(student.logits, labels, guesses, sure),
            "local_pod": self.config.weighted_mean(local_pod, gaps, self.lesson.new_share),
        }

    def finish(self) -> DeepLab:
        self._gaps.close()
        return self.lesson.student


METHOD = PLOP
