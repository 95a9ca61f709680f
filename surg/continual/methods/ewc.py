"""EWC (Kirkpatrick et al. 2017), with a running Fisher estimate (Chaudhry et al. 2018)."""

from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor, nn

from surg.continual.losses import cross_entropy
from surg.continual.method import Method, TrainingPlan
from surg.continual.protocol import Step
from surg.continual.schedule import StepSchedule
from surg.models.deeplab import Output
from surg.models.weights import Weights
from surg.settings import Settings


def min_max(values: Tensor) -> Tensor:
    """Scaled to [0, 1]; all 0 if they are equal."""
    shifted = values - values.min()
    return shifted / shifted.max().clamp(min=torch.finfo(values.dtype).tiny)


def _extended(old: Tensor, weight: Tensor, fill: float) -> Tensor:
    """Shaped like `weight`, with `fill` in the classifier's new rows."""
    values = torch.full_like(weight, fill)
    values[: len(old)] = old
    return values


class EWC(Method):
    class Config(Settings):
        penalty: float = Field(500.0, ge=0)
        """Weight of the Fisher-weighted squared distance from the previous model."""
        fisher_rate: float = Field(0.9, gt=0, le=1)
        """Share of the latest squared gradient in the running Fisher estimate."""

    base_method = "ewc"  # the estimate starts at the base step
    needs_teacher = False
    config: Config

    @classmethod
    def course(cls, config: Config, steps: list[Step], base_schedule: StepSchedule) -> TrainingPlan:
        course = super().course(config, steps, base_schedule)
        return replace(course, base_options={"fisher_rate": config.fisher_rate})

    def prepare(self) -> None:
        self._weights: dict[str, Tensor] = dict(self.lesson.student.named_parameters())
        self._anchors: list[Tensor] = []
        self._importance: list[Tensor] = []
        self.fisher = nn.Module()
        for number, (name, weight) in enumerate(self._weights.items()):
            fisher = torch.ones_like(weight)
            if self.lesson.teacher is not None:
                previous = self.lesson.carried[name]
                fisher = _extended(previous, weight, 1)
                self._importance.append(_extended(min_max(previous), weight, 0))
                self._anchors.append(weight.detach().clone())
            self.fisher.register_buffer(str(number), fisher)

    def losses(self, student: Output, teacher: Output | None, labels: Tensor) -> dict[str, Tensor]:
        losses = {"cross_entropy": cross_entropy(student.logits, labels)}
        if self._anchors:
            # The estimate must not see the penalty's gradient, so `after_backward` adds that.
            with torch.no_grad():
                drift = torch._foreach_sub(list(self._weights.values()), self._anchors)
                self._pull = torch._foreach_mul(drift, self._importance)
                sums = torch._foreach_norm(torch._foreach_mul(self._pull, drift), 1)
            losses["penalty"] = self.config.penalty * torch.stack(sums).sum()
        return losses

    @torch.no_grad()
    def after_backward(self) -> None:
        gradients = [
            torch.zeros_like(weight) if weight.grad is None else weight.grad
            for weight in self._weights.values()
        ]
        squares = torch._foreach_mul(gradients, gradients)
        torch._foreach_lerp_(list(self.fisher.buffers()), squares, self.config.fisher_rate)
        if self._anchors:
            torch._foreach_add_(gradients, self._pull, alpha=2 * self.config.penalty)

    def carry(self) -> Weights:
        return dict(zip(self._weights, self.fisher.buffers(), strict=True))


METHOD = EWC
