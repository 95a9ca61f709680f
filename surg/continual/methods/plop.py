"""PLOP (Douillard et al. 2021): pseudo-labels for the background, and Local POD distillation."""

import math

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from surg.continual.method import Method
from surg.continual.methods.mib import init_from_background
from surg.continual.pod import (
    HALVES,
    QUARTERS,
    WHOLE,
    PodHooks,
    PodSettings,
    mean_l2_norm,
    strip_pool,
)
from surg.data.store.dataset import IGNORE
from surg.models.cpu_ops import argmax_channels
from surg.models.network import Output, SegmentationModel

HISTOGRAM_BINS = 100


def scaled_entropy(teacher_logits: Tensor, student_channel_count: int) -> Tensor:
    """Return the teacher's entropy per pixel, scaled as in PLOP's code."""
    old_count = teacher_logits.shape[1]
    log_probabilities = teacher_logits.log_softmax(1)
    entropy = -(log_probabilities.exp() * log_probabilities).mean(1)
    return entropy / (math.log(old_count) * math.log(student_channel_count))


def histogram_medians(counts: Tensor) -> Tensor:
    """Return the median of each histogram (histograms × equal bins on [0, 1]).

    A median is interpolated within its bin. That of an empty histogram is 0.
    """
    counts = counts.double()
    count_before_bin = counts.cumsum(1) - counts
    half = counts.sum(1, keepdim=True) / 2
    fraction_below_median = ((half - count_before_bin) / counts.clamp(min=0.5)).clamp(0, 1)
    return fraction_below_median.mean(1).float()


def pseudo_label_loss(
    logits: Tensor, labels: Tensor, pseudo_labels: Tensor, confident: Tensor
) -> Tensor:
    """Return the cross-entropy with pseudo-labels on background pixels.

    Background is ignored where the teacher is not confident. Each image is weighted by the
    fraction of its background that has a confident pseudo-label.
    """
    background = labels == 0
    accepted = torch.where(confident, pseudo_labels, IGNORE)
    targets = torch.where(background, accepted, labels)
    image_weights = (background & confident).sum((1, 2)) / (background.sum((1, 2)) + 1e-6)
    per_pixel = F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="none")
    return (image_weights * per_pixel.mean((1, 2))).mean()


def local_pod(difference: Tensor) -> Tensor:
    """Return the Local POD distance for one difference of maps, pooled at three scales."""
    return mean_l2_norm(strip_pool(difference, (WHOLE, HALVES, QUARTERS)))


class PLOP(Method):
    class Config(PodSettings):
        min_threshold: float = Field(0.001, ge=0, le=1)
        """The lowest value of a class's entropy threshold."""

    config: Config
    thresholds: Tensor  # per old channel: a pseudo-label with less entropy is accepted

    def prepare(self) -> None:
        classifier = self.lesson.student.head.classifier
        init_from_background(classifier, self.lesson.step.old_channel_count)
        medians = histogram_medians(self._entropy_histograms())
        self.register_buffer("thresholds", medians.clamp(min=self.config.min_threshold))
        self._hooks = PodHooks(self.lesson)

    def _pseudo_labels(self, teacher: Output) -> tuple[Tensor, Tensor]:
        """Return the teacher's prediction and its entropy (each batch × height × width)."""
        entropy = scaled_entropy(teacher.logits, len(self.lesson.step.channels))
        return argmax_channels(teacher.logits), entropy

    def _entropy_histograms(self) -> Tensor:
        """Count the step's background pixels by pseudo-label and entropy (old channels × bins)."""
        assert self.lesson.teacher is not None
        cell_count = self.lesson.step.old_channel_count * HISTOGRAM_BINS
        counts = torch.zeros(cell_count, dtype=torch.int64, device=self.lesson.training.device)
        for output, labels in self.lesson.survey(self.lesson.teacher):
            pseudo_labels, entropy = self._pseudo_labels(output)
            bins = (entropy * HISTOGRAM_BINS).long().clamp(0, HISTOGRAM_BINS - 1)
            cells = pseudo_labels * HISTOGRAM_BINS + bins
            counts += cells[labels == 0].bincount(minlength=cell_count)
        return counts.view(-1, HISTOGRAM_BINS)

    def losses(self, student: Output, teacher: Output | None, labels: Tensor) -> dict[str, Tensor]:
        assert teacher is not None
        pseudo_labels, entropy = self._pseudo_labels(teacher)
        confident = entropy < self.thresholds[pseudo_labels]
        differences = self._hooks.differences(student, teacher)
        return {
            "cross_entropy": pseudo_label_loss(student.logits, labels, pseudo_labels, confident),
            "local_pod": self.config.pod_loss(local_pod, differences, self.lesson.new_fraction),
        }

    def finish(self) -> SegmentationModel:
        self._hooks.remove()
        return self.lesson.student


METHOD = PLOP
