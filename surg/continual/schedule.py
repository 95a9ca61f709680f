"""The settings for training a head alone, and for training a whole model at one step."""

from typing import Literal

from pydantic import Field

from surg.training.schedule import Schedule


class HeadSchedule(Schedule):
    classifier_lr_scale: float = Field(1.0, gt=0)
    """The classifier's learning rate, relative to `lr`."""
    freeze_norm: bool = False
    """Freeze the batch norms' running statistics."""


class StepSchedule(HeadSchedule):
    backbone_lr_scale: float = Field(1.0, ge=0)
    """The backbone's learning rate, relative to `lr`."""
    flip: bool = True
    """Flip half of the frames left to right."""
    warp: float = Field(0.0, ge=0, le=1)
    """Zoom frames by up to this fraction, rotate them by as many radians, and shift them."""
    sampling: Literal["uniform", "balanced"] = "uniform"
    """`balanced` samples each of the step's classes equally often."""
    keep: Literal["last", "best"] = "last"
    """`best` keeps the epoch with the highest validation mIoU over the classes so far."""
