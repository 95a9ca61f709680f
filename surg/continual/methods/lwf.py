"""LwF (Li and Hoiem 2016): distil the teacher's softmax over the old channels."""

from pydantic import Field
from torch import Tensor

from surg.continual.losses import distillation
from surg.continual.method import Method
from surg.models.network import Output
from surg.settings import Settings
from surg.training.losses.cross_entropy import cross_entropy


class LwF(Method):
    class Config(Settings):
        distillation: float = Field(100.0, ge=0)
        """Weight of the distillation, which is a mean over the old channels."""

    config: Config

    def losses(self, student: Output, teacher: Output | None, labels: Tensor) -> dict[str, Tensor]:
        assert teacher is not None
        return {
            "cross_entropy": cross_entropy(student.logits, labels),
            "distillation": self.config.distillation * distillation(student.logits, teacher.logits),
        }


METHOD = LwF
