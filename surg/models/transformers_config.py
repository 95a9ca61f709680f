"""Reads a transformers checkpoint's config and normalisation, without importing transformers."""

import json
import os
from pathlib import Path
from typing import Any

from surg.errors import UserError
from surg.models.network import IMAGENET_MEAN, IMAGENET_STD
from surg.models.weights import optional_pretrained_file, pretrained_file

TIMM_PREFIX = "timm/"
CONFIG_FILE = "config.json"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
PROVENANCE_KEYS = ("_name_or_path", "transformers_version")

# For a checkpoint that has no image processor, by the first word of its model type.
CLIP_NORMALISATION = ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
SYMMETRIC_NORMALISATION = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
USUAL_NORMALISATION = {
    "clip": CLIP_NORMALISATION,
    "siglip": SYMMETRIC_NORMALISATION,
    "vit": SYMMETRIC_NORMALISATION,
    "beit": SYMMETRIC_NORMALISATION,
}


def is_transformers_name(name: str) -> bool:
    """Return whether `model.backbone` names a folder or a hub repository, other than timm's."""
    if name.startswith(TIMM_PREFIX) or ":" in name:
        return False
    return "/" in name or os.path.isfile(f"{name}/{CONFIG_FILE}")  # noqa: PTH113 (never raises)


def read_transformers_options(name: str) -> dict[str, Any]:
    """Return the checkpoint's `config`, and the `mean` and `std` of its colours.

    Raises:
        UserError: The folder or the hub repository is missing, or holds no transformers model.
    """
    try:
        if Path(name).expanduser().is_file():
            raise UserError(f"{name} is a file. Give the folder that holds {CONFIG_FILE}.")
        config = _read_json(pretrained_file(name, CONFIG_FILE))
        if "model_type" not in config:
            raise UserError(
                f"'{name}' is not a transformers model: its {CONFIG_FILE} has no model_type. "
                "For a timm network, give its name here, and its weights in model.weights."
            )
        mean, std = _normalisation(_read_image_processor(name), config["model_type"])
    except UserError as error:
        raise UserError(f"model.backbone: {error}") from error
    config = {key: value for key, value in config.items() if key not in PROVENANCE_KEYS}
    return {"config": config, "mean": mean, "std": std}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {path} ({error}). Save or download it again.") from error


def _read_image_processor(name: str) -> dict[str, Any]:
    """Return the settings of the checkpoint's image processor, or none if it has no such file."""
    for filename in PROCESSOR_FILES:
        if path := optional_pretrained_file(name, filename):
            settings = _read_json(path)
            return dict(settings.get("image_processor", settings))
    return {}


def _normalisation(processor: dict[str, Any], model_type: str) -> tuple[list[float], list[float]]:
    """Return the mean and the standard deviation of each colour, on a scale of 0 to 1."""
    if processor.get("do_normalize") is False:
        return [0.0] * 3, [1.0] * 3
    family = model_type.partition("_")[0]
    usual_mean, usual_std = USUAL_NORMALISATION.get(family, (IMAGENET_MEAN, IMAGENET_STD))
    mean = processor.get("image_mean") or usual_mean
    std = processor.get("image_std") or usual_std
    return _per_colour(mean), _per_colour(std)


def _per_colour(value: Any) -> list[float]:
    return [float(value)] * 3 if isinstance(value, int | float) else [float(each) for each in value]
