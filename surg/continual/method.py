"""What an incremental method may decide. The loop, the data and the optimiser are shared."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from surg.continual.deeplab import DeepLab, Output
from surg.continual.protocol import Step
from surg.settings import Settings
from surg.training.learner import Session
from surg.training.schedule import Schedule
from surg.training.weights import Weights


@dataclass(frozen=True, kw_only=True)
class Lesson:
    """All that the protocol lets a method see at one step."""

    step: Step
    student: DeepLab  # the previous model, with random classifier rows for the new classes
    teacher: DeepLab | None  # the previous model, frozen; None at the base step
    carried: Weights  # what `carry` returned at the previous step
    frame_count: int
    # Frame numbers below `frame_count` → uint8 images and int64 labels, on the device.
    read: Callable[[NDArray[np.int64]], tuple[Tensor, Tensor]]
    schedule: Schedule
    session: Session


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

    def __init__(self, config: Settings, lesson: Lesson) -> None:
        super().__init__()
        self.config, self.lesson = config, lesson

    def prepare(self) -> None:
        """Initialise the student, or measure the teacher, before the first update."""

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
