"""Saves and loads the state of an unfinished training, as one safetensors file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from surg.digests import json_digest
from surg.engine.entry import Curves
from surg.models.weights import Weights, read_metadata, save_weights


@dataclass
class LoopState:
    """What the training loop needs to resume, besides the learner and the optimiser."""

    update: int = 0  # how many updates are done
    curves: Curves = field(default_factory=dict)
    best_score: float | None = None
    best_weights: Weights = field(default_factory=dict)


def save_checkpoint(
    path: Path, learner: nn.Module, optimizer: torch.optim.Optimizer, state: LoopState
) -> None:
    """Replace the checkpoint atomically."""
    tensors = {f"learner/{name}": value for name, value in learner.state_dict().items()}
    tensors |= {f"best/{name}": value for name, value in state.best_weights.items()}
    for index, parameter_state in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{index}/{name}": value for name, value in parameter_state.items()}
    tensors = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
    metadata = {"update": state.update, "curves": state.curves, "best_score": state.best_score}
    temporary = path.with_suffix(".draft")
    save_weights(temporary, tensors, metadata | {"checksum": _checksum(tensors, metadata)})
    temporary.replace(path)


def load_checkpoint(path: Path, learner: nn.Module, optimizer: torch.optim.Optimizer) -> LoopState:
    """Restore the learner and the optimiser in place, and return the loop's state.

    If the checkpoint is missing or damaged, training starts over, which only costs time.
    """
    try:
        tensors = load_file(path)
        metadata = read_metadata(path)
        stored_checksum = metadata.pop("checksum")
        if stored_checksum != _checksum(tensors, metadata):
            return LoopState()
    except (FileNotFoundError, SafetensorError, ValueError, KeyError, TypeError):
        return LoopState()

    sections: dict[str, Weights] = {"learner": {}, "best": {}, "optimizer": {}}
    for key, value in tensors.items():
        section, name = key.split("/", 1)
        sections[section][name] = value
    learner.load_state_dict(sections["learner"])

    parameters = [weight for group in optimizer.param_groups for weight in group["params"]]
    for key, value in sections["optimizer"].items():
        index, name = key.split("/")
        parameter = parameters[int(index)]
        optimizer.state[parameter][name] = _match_layout(value, parameter)

    curves = {name: [tuple(point) for point in curve] for name, curve in metadata["curves"].items()}
    return LoopState(metadata["update"], curves, metadata["best_score"], sections["best"])


def _checksum(tensors: Weights, metadata: dict[str, Any]) -> str:
    layout = {name: [str(value.dtype), list(value.shape)] for name, value in tensors.items()}
    checksum = xxhash.xxh3_128(json_digest([layout, metadata]).encode())
    for name in sorted(tensors):
        raw_bytes = tensors[name].flatten().view(torch.uint8)
        checksum.update(raw_bytes.numpy().data)
    return checksum.hexdigest()


def _match_layout(value: Tensor, parameter: Tensor) -> Tensor:
    """Return an optimiser's tensor on its parameter's device, and with the same strides.

    Fused optimisers walk raw memory, so other strides would pair the wrong elements.
    """
    if value.shape == parameter.shape:
        return torch.empty_like(parameter).copy_(value)
    return value.to(parameter.device)  # the step count
