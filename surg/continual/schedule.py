"""The settings for training a head alone, and for training a whole model at one step."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from surg.errors import UserError
from surg.settings import AddedLater
from surg.training.losses import find_loss, loss_weights
from surg.training.schedule import Schedule


class HeadSchedule(Schedule):
    classifier_lr_scale: float = Field(1.0, gt=0)
    """The classifier's learning rate, relative to `lr`."""
    freeze_norm: bool = False
    """Freeze the batch norms' running statistics."""


class StepSchedule(HeadSchedule):
    backbone_lr_scale: float = Field(1.0, ge=0)
    """The backbone's learning rate, relative to `lr`."""
    layer_decay: Annotated[float, AddedLater] = Field(1.0, gt=0, le=1)
    """Each backbone block's learning rate, relative to the next one's. About 0.8 suits a ViT."""
    loss: Annotated[str, AddedLater] = "cross_entropy"
    """`cross_entropy`, `dice`, `focal`, `file.py:Class`, or a sum such as `focal+0.5*dice`."""
    coarse_loss: Annotated[bool, AddedLater] = False
    """Compute the loss on one pixel in 16, instead of upsampling the logits."""
    flip: bool = True
    """Flip half of the frames left to right."""
    warp: float = Field(0.0, ge=0, le=1)
    """Zoom frames by up to this fraction, rotate them by as many radians, and shift them."""
    colour: Annotated[float, AddedLater] = Field(0.0, ge=0, le=1)
    """Change brightness and saturation by up to this fraction, and tint by a third of it."""
    sampling: Literal["uniform", "balanced", "sqrt"] = "uniform"
    """`balanced` samples each of the step's classes equally often. `sqrt` goes halfway."""
    average: Annotated[float, AddedLater] = Field(0.0, ge=0, lt=1)
    """End with a moving average of the weights, which has this decay per update, such as 0.99."""
    keep: Literal["last", "best"] = "last"
    """`best` keeps the epoch with the highest validation mIoU over the classes so far."""

    @field_validator("loss")
    @classmethod
    def _check_losses_exist(cls, expression: str) -> str:
        try:
            for name in loss_weights(expression):
                find_loss(name)
        except UserError as error:
            raise ValueError(str(error)) from error
        return expression
