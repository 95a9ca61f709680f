"""MBS (Park et al. 2024) for DeepLab: features stand for patches, classifier rows for tokens."""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from surg.continual.losses import cross_entropy, one_hot
from surg.continual.method import Method
from surg.data.store.dataset import IGNORE
from surg.models.deeplab import Output
from surg.settings import Settings
from surg.training.reductions import masked_mean


def selective_labels(labels: Tensor, taught: Tensor, confidence: float, floor: float) -> Tensor:
    """Background becomes a sure old instrument, or is ignored if the teacher doubts it."""
    best, guesses = taught[:, 1:].max(1)
    otherwise = torch.where(taught[:, 0] < floor, IGNORE, 0)
    return torch.where(labels == 0, torch.where(best >= confidence, guesses + 1, otherwise), labels)


def adaptive_feature_loss(student: Tensor, teacher: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean squared error, over the features whose pixel has any weight."""
    weights = F.interpolate(weights[:, None], student.shape[2:], mode="nearest-exact")[:, 0]
    errors = (student.float() - teacher.float()).square().mean(1)
    return masked_mean(weights * errors, weights > 0)


def label_guided_distillation(logits: Tensor, taught: Tensor, labels: Tensor) -> Tensor:
    """On a new class's pixels, the teacher's background probability goes to that class."""
    new = one_hot(labels, logits.shape[1])[:, taught.shape[1] :]
    background = taught[:, :1]
    targets = [background * ~new.any(1, keepdim=True), taught[:, 1:], background * new]
    return -(torch.cat(targets, 1) * logits.log_softmax(1)).mean()


def row_overlap(weight: Tensor, old_count: int) -> Tensor:
    """The mean |cosine| between each new classifier row and every other row, which is detached."""
    rows = F.normalize(weight.flatten(1), dim=1)
    itself = torch.eye(len(rows), dtype=torch.bool, device=rows.device)[old_count:]
    cosines = (rows[old_count:] @ rows.detach().T).masked_fill(itself, 0)
    return cosines.abs().sum(1).mean() / (len(rows) - 1)


class MBS(Method):
    class Config(Settings):
        confidence: float = Field(0.7, gt=0, le=1)
        """The teacher's probability from which background takes an old instrument's label."""
        background_floor: float = Field(0.5, ge=0, le=1)
        """Other background is ignored if the teacher's probability for it is lower."""
        features: float = Field(1.0, ge=0)
        """Weight of the distillation of the features that the classifier reads."""
        distillation: float = Field(25.0, ge=0)
        """Weight of the label-guided distillation, which is a mean over all channels."""
        orthogonality: float = Field(1.0, ge=0)
        """Weight of the new rows' overlap with the others, times the new classes' share."""

    config: Config

    @torch.no_grad()
    def prepare(self) -> None:
        for tensor in self.lesson.student.head.classifier.parameters():
            tensor[self.lesson.step.old_channel_count :] = tensor[0]

    def losses(self, student: Output, teacher: Output | None, labels: Tensor) -> dict[str, Tensor]:
        assert teacher is not None
        config, lesson = self.config, self.lesson
        taught = teacher.logits.softmax(1)
        targets = selective_labels(labels, taught, config.confidence, config.background_floor)
        old_count = lesson.step.old_channel_count
        weights = torch.where(targets == 0, taught[:, 0], targets < old_count)
        drift = adaptive_feature_loss(student.features, teacher.features, weights)
        distilled = label_guided_distillation(student.logits, taught, labels)
        overlap = row_overlap(lesson.student.head.classifier.weight, old_count)
        return {
            "cross_entropy": cross_entropy(student.logits, targets),
            "features": config.features * drift,
            "distillation": config.distillation * distilled,
            "orthogonality": config.orthogonality * lesson.new_share * overlap,
        }


METHOD = MBS
