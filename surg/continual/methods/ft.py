"""Fine-tuning: plain cross-entropy on the current labels. It forgets, and is the lower bound."""

from torch import Tensor

from surg.continual.method import Method
from surg.models.network import Output
from surg.training.losses.cross_entropy import cross_entropy


class FineTuning(Method):
    needs_teacher = False

    def losses(self, student: Output, teacher: Output | None, labels: Tensor) -> dict[str, Tensor]:
        return {"cross_entropy": cross_entropy(student.logits, labels)}


METHOD = FineTuning
