"""MBS (Park et al. 2024): selective pseudo-labels, label-guided distillation and orthogonality.

The paper uses a transformer. Here, the decoder's features replace its patch embeddings, and the
classifier's rows replace its class tokens.
"""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from surg.continual.losses import one_hot
from surg.continual.method import Method
from surg.data.store.dataset import IGNORE
from surg.models.network import Output
from surg.settings import Settings
from surg.training.losses.cross_entropy import cross_entropy
from surg.training.reductions import masked_mean


def selective_pseudo_labels(
    labels: Tensor, teacher_probabilities: Tensor, confidence: float, background_floor: float
) -> Tensor:
    """Return the labels, with the teacher's pseudo-labels on background pixels.

    Such a pixel takes an old class whose probability reaches `confidence`. Otherwise it is ignored
    if the probability of background is below `background_floor`.
    """
    best_probability, best_class = teacher_probabilities[:, 1:].max(1)
    fallback = torch.where(teacher_probabilities[:, 0] < background_floor, IGNORE, 0)
    pseudo_labels = torch.where(best_probability >= confidence, best_class + 1, fallback)
    return torch.where(labels == 0, pseudo_labels, labels)


def adaptive_feature_loss(student: Tensor, teacher: Tensor, pixel_weights: Tensor) -> Tensor:
    """Return the features' weighted squared error, averaged over the places with any weight."""
    weights = F.interpolate(pixel_weights[:, None], student.shape[2:], mode="nearest-exact")[:, 0]
    errors = (student.float() - teacher.float()).square().mean(1)  # batch × height × width
    return masked_mean(weights * errors, weights > 0)


def label_guided_distillation(
    logits: Tensor, teacher_probabilities: Tensor, labels: Tensor
) -> Tensor:
    """Return the cross-entropy with the teacher's probabilities, corrected by the labels.

    On a pixel of a new class, the teacher's probability of background goes to that class.
    """
    old_count = teacher_probabilities.shape[1]
    new_masks = one_hot(labels, logits.shape[1])[:, old_count:]
    is_new = new_masks.any(1, keepdim=True)
    background = teacher_probabilities[:, :1]
    old = teacher_probabilities[:, 1:]
    targets = torch.cat([background * ~is_new, old, background * new_masks], 1)
    return -(targets * logits.log_softmax(1)).mean()


def orthogonality_loss(weight: Tensor, old_count: int) -> Tensor:
    """Return the mean |cosine| between each new classifier row and every other row.

    The other row is detached, so only new rows get a gradient.
    """
    rows = F.normalize(weight.flatten(1), dim=1)  # channels × features
    same_row = torch.eye(len(rows), dtype=torch.bool, device=rows.device)[old_count:]
    cosines = (rows[old_count:] @ rows.detach().T).masked_fill(same_row, 0)  # new × channels
    return cosines.abs().sum(1).mean() / (len(rows) - 1)


class MBS(Method):
    class Config(Settings):
        confidence: float = Field(0.7, gt=0, le=1)
        """The teacher's probability at which a background pixel takes an old class's label."""
        background_floor: float = Field(0.5, ge=0, le=1)
        """Other background pixels are ignored if the teacher's background probability is lower."""
        features: float = Field(1.0, ge=0)
        """Weight of the distillation of the classifier's input features."""
        distillation: float = Field(25.0, ge=0)
        """Weight of the label-guided distillation, which is a mean over all channels."""
        orthogonality: float = Field(1.0, ge=0)
        """Weight of the orthogonality loss, which is also scaled by the fraction of new classes."""

    config: Config

    @torch.no_grad()
    def prepare(self) -> None:
        """Start each new class with background's classifier weights and bias."""
        old_count = self.lesson.step.old_channel_count
        for parameter in self.lesson.student.head.classifier.parameters():
            parameter[old_count:] = parameter[0]

    def losses(self, student: Output, teacher: Output | None, labels: Tensor) -> dict[str, Tensor]:
        assert teacher is not None
        config = self.config
        old_count = self.lesson.step.old_channel_count
        probabilities = teacher.logits.softmax(1)
        targets = selective_pseudo_labels(
            labels, probabilities, config.confidence, config.background_floor
        )
        # Background counts by its probability, old classes fully, and other pixels not at all.
        pixel_weights = torch.where(targets == 0, probabilities[:, 0], targets < old_count)
        feature_loss = adaptive_feature_loss(student.features, teacher.features, pixel_weights)
        logit_loss = label_guided_distillation(student.logits, probabilities, labels)
        row_loss = orthogonality_loss(self.lesson.student.head.classifier.weight, old_count)
        return {
            "cross_entropy": cross_entropy(student.logits, targets),
            "features": config.features * feature_loss,
            "distillation": config.distillation * logit_loss,
            "orthogonality": config.orthogonality * self.lesson.new_fraction * row_loss,
        }


METHOD = MBS
