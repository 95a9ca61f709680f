"""`Method`, the base class of incremental methods. docs/methods.md explains how to write one.

A method supplies losses and hooks. The loop, the data and the optimiser are shared.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from surg.continual.protocol import Step
from surg.continual.schedule import StepSchedule
from surg.models.network import Output, SegmentationModel
from surg.models.settings import Architecture
from surg.models.weights import Weights
from surg.settings import Settings
from surg.training.device import autocast
from surg.training.learner import TrainingContext

SELF = "self"  # as a `base_method`, it stands for the method that names it


@dataclass(frozen=True, kw_only=True)
class StepContext:
    """The models and the data that a method may use at one step."""

    step: Step
    student: (
        SegmentationModel  # the previous model, with random classifier rows for the new classes
    )
    teacher: SegmentationModel | None  # the previous model, frozen; None at the base step
    carried: Weights  # what `carry` returned at the previous step
    frame_count: int  # of the step's training frames
    # Takes indices below `frame_count`, and returns uint8 images and int64 labels on the device.
    read: Callable[[NDArray[np.int64]], tuple[Tensor, Tensor]]
    # Frames × channels: true for a new class that the frame's source does not label.
    unlabelled: NDArray[np.bool_]
    schedule: StepSchedule
    training: TrainingContext

    @property
    def new_fraction(self) -> float:
        """Return the fraction of the student's channels that are new classes."""
        return len(self.step.new) / len(self.step.channels)

    def survey(self, model: SegmentationModel) -> Iterator[tuple[Output, Tensor]]:
        """Run a model on all the step's training frames, and yield each batch's output and labels.

        The frames are not augmented, and the outputs have no gradients.
        """
        for start in range(0, self.frame_count, self.schedule.batch_size):
            stop = min(start + self.schedule.batch_size, self.frame_count)
            images, labels = self.read(np.arange(start, stop))
            with torch.no_grad(), autocast(self.training.device, self.training.precision):
                output = model(images)
            yield output, labels
            self.training.report(f"{self.training.label}: statistics", stop, self.frame_count)


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """A method's steps, and how the base step is trained. Equal base steps share one stage."""

    steps: list[Step]
    base_schedule: StepSchedule
    base_method: str
    base_options: dict[str, Any] = field(default_factory=dict)  # the options of `base_method`


class Method(nn.Module):
    """An incremental method. Each step gets a new instance, and only `losses` is required.

    Buffers and parameters that it registers are checkpointed, and the parameters are trained.
    """

    class Config(Settings):
        """The method's own options, set as `incremental.options.<name>`."""

    # Part of the stage's key. Raise it when a release of surg changes the method's results.
    version: ClassVar[int] = 1
    # The method that trains the base step, or "self". Methods that name the same one share it.
    base_method: ClassVar[str] = "ft"
    # If it trains the base step itself: the options that have no effect there. Trials that differ
    # only in these share that stage.
    incremental_only_options: ClassVar[tuple[str, ...]] = ()
    needs_teacher: ClassVar[bool] = True  # whether `losses` reads the teacher's output
    replayable: ClassVar[bool] = True  # whether an update can be replayed as a CUDA graph

    config: Any

    def __init__(self, config: Settings, lesson: StepContext) -> None:
        super().__init__()
        self.config = config
        self.lesson = lesson  # plug-ins depend on this name, and on `course`

    @classmethod
    def course(cls, config: Any, steps: list[Step], base_schedule: StepSchedule) -> TrainingPlan:
        """Return the training plan for the task's steps and the recipe's `base` section."""
        return TrainingPlan(steps=steps, base_schedule=base_schedule, base_method=cls.base_method)

    @classmethod
    def check_architecture(cls, architecture: Architecture) -> None:
        """Raise UnsuitableModelError if this method cannot train such a model."""

    def prepare(self) -> None:
        """Initialise the student, or compute statistics of the teacher, before the first update."""

    def inputs(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the batch that the teacher and the student will see. It is on the device."""
        return images, labels

    def losses(self, student: Output, teacher: Output | None, labels: Tensor) -> dict[str, Tensor]:
        """Return weighted scalar losses, by name. In `labels`, old classes are background."""
        raise TypeError(f"{type(self).__name__} must define `losses`")

    def after_backward(self) -> None:
        """Read or edit the student's gradients before the optimiser steps."""

    def finish(self) -> SegmentationModel:
        """Return the model that is saved, scored and used as the next teacher."""
        return self.lesson.student

    def carry(self) -> Weights:
        """Return the tensors that the next step gets as `lesson.carried`."""
        return {}
