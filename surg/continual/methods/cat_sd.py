"""CAT-SD (Xu et al. 2024): class-aware temperatures, and distillation of shifted strips."""

from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor

from surg.continual.exemplars import collect_exemplars, paste_exemplars
from surg.continual.losses import distillation
from surg.continual.method import Method, TrainingPlan
from surg.continual.pod import HALVES, QUARTERS, GridCuts, strip_pool
from surg.continual.protocol import Step
from surg.continual.schedule import StepSchedule
from surg.models.network import Output
from surg.models.weights import Weights
from surg.settings import Settings
from surg.training.losses.cross_entropy import cross_entropy

SHIFTED: GridCuts = (3 / 14, 11 / 14)  # published for 14×14 maps


class CatSD(Method):
    class Config(Settings):
        distillation: float = Field(100.0, ge=0)
        """Weight of the distillation of logits."""
        features: float = Field(50.0, ge=0)
        """Weight of the mean squared errors of the last backbone map and of its strips."""
        temperature: float = Field(4.0, gt=0)
        """Temperature of the distillation, except at pixels labelled with an old class."""
        old_temperature: float = Field(3.0, gt=0)
        """Temperature at pixels labelled with an old class, which only replay produces."""
        replay: int = Field(0, ge=0, le=1000)
        """Exemplars stored per class, to be pasted into the frames of later steps."""

    config: Config

    @classmethod
    def course(cls, config: Config, steps: list[Step], base_schedule: StepSchedule) -> TrainingPlan:
        plan = super().course(config, steps, base_schedule)
        if not config.replay:
            return plan
        # The base step must store exemplars too, so it cannot be shared with other methods.
        return replace(plan, base_method="cat_sd", base_options={"replay": config.replay})

    def inputs(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        if not self.lesson.carried:
            return images, labels
        return paste_exemplars(self.lesson.carried, images, labels)

    def losses(self, student: Output, teacher: Output | None, labels: Tensor) -> dict[str, Tensor]:
        losses = {"cross_entropy": cross_entropy(student.logits, labels)}
        if teacher is None:
            return losses
        config = self.config
        is_old = (labels > 0) & (labels < self.lesson.step.old_channel_count)
        temperature = torch.where(is_old[:, None], config.old_temperature, config.temperature)
        logit_loss = distillation(student.logits / temperature, teacher.logits / temperature)
        difference = student.stages[-1].float() - teacher.stages[-1].float()
        map_loss = difference.square().mean()
        strip_loss = strip_pool(difference, (HALVES, QUARTERS, SHIFTED)).square().mean()
        return losses | {
            "distillation": config.distillation * logit_loss,
            "features": config.features * (map_loss + strip_loss),
        }

    def carry(self) -> Weights:
        return collect_exemplars(self.lesson, self.config.replay) if self.config.replay else {}


METHOD = CatSD
