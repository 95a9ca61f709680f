"""MiB (Cermelli et al. 2020): losses that allow for the changing meaning of background.

In a step's labels, background includes the old classes. For the teacher, it includes the new ones.
"""

import math

import torch
from pydantic import Field
from torch import Tensor, nn

from surg.continual.losses import unbiased_cross_entropy, unbiased_distillation
from surg.continual.method import Method
from surg.models.network import Output
from surg.settings import Settings


@torch.no_grad()
def init_from_background(classifier: nn.Conv2d, old_count: int) -> None:
    """Initialise the new rows so that they and background split its probability evenly."""
    assert classifier.bias is not None
    new_count = classifier.out_channels - old_count
    bias = classifier.bias[0] - math.log(new_count + 1)
    classifier.weight[old_count:] = classifier.weight[0]
    classifier.bias[old_count:] = bias
    classifier.bias[0] = bias


class MiB(Method):
    class Config(Settings):
        distillation: float = Field(10.0, ge=0)
        """Weight of the unbiased distillation."""

    config: Config

    def prepare(self) -> None:
        classifier = self.lesson.student.head.classifier
        init_from_background(classifier, self.lesson.step.old_channel_count)

    def losses(self, student: Output, teacher: Output | None, labels: Tensor) -> dict[str, Tensor]:
        assert teacher is not None
        old_count = self.lesson.step.old_channel_count
        logit_loss = unbiased_distillation(student.logits, teacher.logits)
        return {
            "cross_entropy": unbiased_cross_entropy(student.logits, labels, old_count),
            "distillation": self.config.distillation * logit_loss,
        }


METHOD = MiB
