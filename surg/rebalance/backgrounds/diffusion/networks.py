"""diffusers' networks and schedulers as JSON, and back."""

from collections.abc import Mapping
from typing import Any

import torch

from surg.extras import require_extra
from surg.models.weights import Weights


def public_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Without the folder and library version that diffusers notes, which would change digests."""
    return {key: value for key, value in config.items() if not key.startswith("_")}


def describe(network: Any) -> dict[str, Any]:
    return {"class": type(network).__name__, "config": public_config(network.config)}


def build(description: Mapping[str, Any]) -> Any:
    require_extra("backgrounds", "A diffusion model", "diffusers")  # a worker's node may lack it
    import diffusers

    return getattr(diffusers, description["class"]).from_config(description["config"])


def rebuild(description: Mapping[str, Any], weights: Weights) -> Any:
    with torch.device("meta"):  # a random start of Stable Diffusion's size takes many seconds
        network = build(description)
    network.load_state_dict(weights, assign=True)
    return network.eval()
