"""Offline: all classes in one step, with the base settings. It is the upper reference."""

from typing import Literal

from surg.continual.method import TrainingPlan
from surg.continual.methods.ft import FineTuning
from surg.continual.protocol import Step
from surg.continual.schedule import StepSchedule
from surg.settings import Settings


class Offline(FineTuning):
    class Config(Settings):
        sampling: Literal["balanced", "uniform"] = "balanced"
        """Replaces `base.sampling`. With uniform sampling, rare classes are hardly learned."""

    @classmethod
    def course(cls, config: Config, steps: list[Step], base_schedule: StepSchedule) -> TrainingPlan:
        joint_step = Step(old=(), new=steps[-1].channels[1:])
        schedule = base_schedule.model_copy(update={"sampling": config.sampling})
        return super().course(config, [joint_step], schedule)


METHOD = Offline
