"""Chooses between `foundation` and `small` for a SurgCSS command that names no preset."""

from collections.abc import Sequence
from typing import Any

from surg.engine.user_code.files import names_a_file
from surg.models.build import complete_encoder_spec
from surg.models.encoders.timm import DILATED_OPTIONS
from surg.models.settings import Architecture
from surg.models.transformers_config import is_transformers_name
from surg.progress import console
from surg.recipes.decode import DataSettings

Stated = Sequence[tuple[str, Any]]

NEEDS_TRAINED_ENCODER = (("model.weights", "random"), ("incremental.method", "rcil"))
DESCRIBES_RESNET_DEEPLAB = ("model.weights", "model.aspp_rates")  # unless a backbone is named too


def choose_preset(stated: Stated) -> str:
    """Return `foundation`, unless the stated values call for a trained encoder."""
    if frozen := [value for key, value in stated if key == "model.frozen"]:
        return "foundation" if all(frozen) else "small"
    if key := _key_that_calls_for_training(stated):
        return fall_back_to_small(key)
    return "foundation"


def fall_back_to_small(key: str) -> str:
    """Say which setting rules out `foundation`, and return `small`."""
    console.print(
        f"Because of {key}, the preset is small, which trains its encoder. "
        "For a frozen one, add --preset foundation."
    )
    return "small"


def _key_that_calls_for_training(stated: Stated) -> str | None:
    for key, value in stated:
        if (key, value) in NEEDS_TRAINED_ENCODER:
            return key
    if backbones := [str(value) for key, value in stated if key == "model.backbone"]:
        return "model.backbone" if any(map(_suits_small, backbones)) else None
    return next((key for key, _value in stated if key in DESCRIBES_RESNET_DEEPLAB), None)


def _suits_small(backbone: str) -> bool:
    """Return whether this is a user's own encoder, or a CNN that DeepLab can dilate."""
    if names_a_file(backbone):
        return True
    if is_transformers_name(backbone):
        return False
    spec = complete_encoder_spec(Architecture(backbone=backbone), DataSettings().size)
    return spec.options == DILATED_OPTIONS
