"""The schedules of a head's training, and of a whole step's."""

from typing import Literal

from pydantic import Field

from surg.training.schedule import Schedule


class HeadSchedule(Schedule):
    classifier_lr_scale: float = Field(1.0, gt=0)
    """The classifier's rate, relative to `lr`."""
    freeze_norm: bool = False
    """Keep batch-norm statistics as they are."""


class StepSchedule(HeadSchedule):
    backbone_lr_scale: float = Field(1.0, ge=0)
    """The backbone's rate, relative to `lr`."""
    flip: bool = True
    """Mirror half of the frames."""
    warp: float = Field(0.0, ge=0, le=1)
    """Zoom frames by up to this share, turn them by as many radians, and shift them a little."""
    sampling: Literal["uniform", "balanced"] = "uniform"
    """`balanced` draws each of the step's classes equally often."""
    keep: Literal["last", "best"] = "last"
    """`best` keeps the epoch with the highest validation mIoU over the classes so far."""
