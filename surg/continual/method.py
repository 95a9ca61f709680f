"""What an incremental method may decide. The loop, the data and the optimiser are shared."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from surg.continual.protocol import Step
from surg.continual.schedule import StepSchedule
from surg.models.deeplab import DeepLab, Output
from surg.models.weights import Weights
from surg.settings import Settings
from surg.training.device import autocast
from surg.training.learner import TrainingContext


@dataclass(frozen=True, kw_only=True)
class StepContext:
    """All that the protocol lets a method see at one step."""

    step: Step
    student: DeepLab  # the previous model, with random classifier rows for the new classes
    teacher: DeepLab | None  # the previous model, frozen; None at the base step
    carried: Weights  # what `carry` returned at the previous step
    frame_count: int
    # Frame numbers below `frame_count` → uint8 images and int64 labels, on the device.
    read: Callable[[NDArray[np.int64]], tuple[Tensor, Tensor]]
    unlabelled: NDArray[np.bool_]  # frames × channels: new classes that its source leaves out
    schedule: StepSchedule
    session: TrainingContext

    @property
    def new_share(self) -> float:
        """The new classes' share of the student's channels."""
        return len(self.step.new) / len(self.step.channels)

    def survey(self, model: DeepLab) -> Iterator[tuple[Output, Tensor]]:
        """A model's output, without gradients, and the labels, over the step's training frames."""
        for start in range(0, self.frame_count, self.schedule.batch_size):
            stop = min(start + self.schedule.batch_size, self.frame_count)
            images, labels = self.read(np.arange(start, stop))
            with torch.no_grad(), autocast(self.session.device, self.session.precision):
                output = model(images)
            yield output, labels
            self.session.report(f"{self.session.label}: survey", stop, self.frame_count)


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """The steps that a method takes, and how it trains the first. Equal base steps are shared."""

    steps: list[Step]
    base_schedule: StepSchedule
    base_method: str
    base_options: dict[str, Any] = field(default_factory=dict)  # those that bear on the base step


class Method(nn.Module):
    """One instance trains one step. Buffers that it registers survive an interruption."""

    class Config(Settings):
        """The method's own options, set as `incremental.options.<name>`."""

    version: ClassVar[int] = 1  # part of the stage key: raise it when behaviour changes
    # The method that trains the base step. Methods that name the same one share that stage.
    base_method: ClassVar[str] = "ft"
    needs_teacher: ClassVar[bool] = True  # whether `losses` reads the teacher's output
    replayable: ClassVar[bool] = True  # False if `losses` reads values on the host

    config: Any

    def __init__(self, config: Settings, lesson: StepContext) -> None:
        super().__init__()
        self.config, self.lesson = config, lesson

    @classmethod
    def course(cls, config: Any, steps: list[Step], base_schedule: StepSchedule) -> TrainingPlan:
        """What the planner makes of the task's steps and the recipe's `base` section."""
        return TrainingPlan(steps=steps, base_schedule=base_schedule, base_method=cls.base_method)

    def prepare(self) -> None:
        """Initialise the student, or measure the teacher, before the first update."""

    def inputs(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Change a batch, on the device, before teacher and student see it."""
        return images, labels

    def losses(self, student: Output, teacher: Output | None, labels: Tensor) -> dict[str, Tensor]:
        """Named, weighted terms. Labels are channel numbers, with old classes as background."""
        raise TypeError(f"{type(self).__name__} must define `losses`")

    def after_backward(self) -> None:
        """Read or edit the student's gradients before the optimiser steps."""

    def finish(self) -> DeepLab:
        """The model that is saved, scored and made the next teacher."""
        return self.lesson.student

    def carry(self) -> Weights:
        """State for the next step."""
        return {}
