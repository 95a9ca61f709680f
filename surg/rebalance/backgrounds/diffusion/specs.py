"""Converts diffusers' models and schedulers to and from specs: their class and config, as JSON."""

from collections.abc import Mapping
from typing import Any

import torch

from surg.extras import require_extra
from surg.models.weights import Weights


def to_spec(model: Any) -> dict[str, Any]:
    # The private keys hold a folder and diffusers' version, which would change the file's digest.
    config = {key: value for key, value in model.config.items() if not key.startswith("_")}
    return {"class": type(model).__name__, "config": config}


def from_spec(spec: Mapping[str, Any]) -> Any:
    """Build a scheduler, or a model with random weights."""
    require_extra("backgrounds", "A diffusion model", "diffusers")  # a worker's node may lack it
    import diffusers

    return getattr(diffusers, spec["class"]).from_config(spec["config"])


def from_spec_and_weights(spec: Mapping[str, Any], weights: Weights) -> Any:
    """Build a model with the given weights, in eval mode."""
    with torch.device("meta"):  # initialising a model of Stable Diffusion's size takes many seconds
        model = from_spec(spec)
    model.load_state_dict(weights, assign=True)
    return model.eval()
