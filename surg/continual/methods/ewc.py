"""EWC (Kirkpatrick et al. 2017), with a running Fisher estimate (Chaudhry et al. 2018)."""

from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor, nn

from surg.continual.method import Method, TrainingPlan
from surg.continual.protocol import Step
from surg.continual.schedule import StepSchedule
from surg.models.network import Output
from surg.models.weights import Weights
from surg.settings import Settings
from surg.training.losses.cross_entropy import cross_entropy


def _min_max_scale(values: Tensor) -> Tensor:
    """Return the values scaled to [0, 1], or zeros if they are all equal."""
    shifted = values - values.min()
    return shifted / shifted.max().clamp(min=torch.finfo(values.dtype).tiny)


def _pad_rows(values: Tensor, like: Tensor, fill: float) -> Tensor:
    """Return the values in the shape of `like`, with `fill` in the classifier's new rows."""
    padded = torch.full_like(like, fill)
    padded[: len(values)] = values
    return padded


class EWC(Method):
    class Config(Settings):
        penalty: float = Field(500.0, ge=0)
        """Weight of the Fisher-weighted squared distance from the previous model."""
        fisher_rate: float = Field(0.9, gt=0, le=1)
        """Weight of the latest squared gradient in the running Fisher estimate."""

    base_method = "ewc"  # the estimate starts at the base step
    needs_teacher = False
    config: Config

    @classmethod
    def course(cls, config: Config, steps: list[Step], base_schedule: StepSchedule) -> TrainingPlan:
        plan = super().course(config, steps, base_schedule)
        return replace(plan, base_options={"fisher_rate": config.fisher_rate})

    def prepare(self) -> None:
        self._weights: dict[str, Tensor] = dict(self.lesson.student.named_parameters())
        # Both lists have a tensor per weight, and stay empty at the base step.
        self._previous_weights: list[Tensor] = []
        self._importance: list[Tensor] = []
        self.fisher = nn.Module()  # holds the running estimate as buffers, for checkpoints
        for index, (name, weight) in enumerate(self._weights.items()):
            fisher = torch.ones_like(weight)
            if self.lesson.teacher is not None:
                previous_fisher = self.lesson.carried[name]
                fisher = _pad_rows(previous_fisher, weight, fill=1)
                self._importance.append(_pad_rows(_min_max_scale(previous_fisher), weight, fill=0))
                self._previous_weights.append(weight.detach().clone())
            self.fisher.register_buffer(str(index), fisher)

    def losses(self, student: Output, teacher: Output | None, labels: Tensor) -> dict[str, Tensor]:
        losses = {"cross_entropy": cross_entropy(student.logits, labels)}
        if self._previous_weights:
            # The penalty's gradient must stay out of the Fisher estimate, so `after_backward`
            # adds it by hand.
            with torch.no_grad():
                changes = torch._foreach_sub(list(self._weights.values()), self._previous_weights)
                self._weighted_changes = torch._foreach_mul(changes, self._importance)
                weighted_squares = torch._foreach_mul(self._weighted_changes, changes)
                sums = torch._foreach_norm(weighted_squares, 1)
            losses["penalty"] = self.config.penalty * torch.stack(sums).sum()
        return losses

    @torch.no_grad()
    def after_backward(self) -> None:
        """Update the Fisher estimate, and then add the penalty's gradient."""
        gradients = [
            torch.zeros_like(weight) if weight.grad is None else weight.grad
            for weight in self._weights.values()
        ]
        squares = torch._foreach_mul(gradients, gradients)
        torch._foreach_lerp_(list(self.fisher.buffers()), squares, self.config.fisher_rate)
        if self._previous_weights:
            torch._foreach_add_(gradients, self._weighted_changes, alpha=2 * self.config.penalty)

    def carry(self) -> Weights:
        """Return the Fisher estimate, by parameter name."""
        return dict(zip(self._weights, self.fisher.buffers(), strict=True))


METHOD = EWC
