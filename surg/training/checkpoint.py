"""The state of an unfinished training, as one safetensors file."""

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
class History:
    update: int = 0
    curves: Curves = field(default_factory=dict)
    best_score: float | None = None
    best_weights: Weights = field(default_factory=dict)


def save_checkpoint(
    path: Path, learner: nn.Module, optimizer: torch.optim.Optimizer, history: History
) -> None:
    tensors = {f"learner/{name}": value for name, value in learner.state_dict().items()}
    tensors |= {f"best/{name}": value for name, value in history.best_weights.items()}
    for number, state in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{number}/{name}": value for name, value in state.items()}
    facts = {"update": history.update, "curves": history.curves, "best_score": history.best_score}
    tensors = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
    draft = path.with_suffix(".draft")
    save_weights(draft, tensors, facts | {"checksum": _checksum(tensors, facts)})
    draft.replace(path)


def _checksum(tensors: Weights, facts: dict[str, Any]) -> str:
    layout = {name: [str(value.dtype), list(value.shape)] for name, value in tensors.items()}
    checksum = xxhash.xxh3_128(json_digest([layout, facts]).encode())
    for name in sorted(tensors):
        checksum.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return checksum.hexdigest()


def load_checkpoint(path: Path, learner: nn.Module, optimizer: torch.optim.Optimizer) -> History:
    """A missing or damaged checkpoint gives a new history: it only costs the time to get there."""
    try:
        tensors, facts = load_file(path), read_metadata(path)
        if facts.pop("checksum") != _checksum(tensors, facts):
            return History()
    except (FileNotFoundError, SafetensorError, ValueError, KeyError, TypeError):
        return History()
    parts: dict[str, Weights] = {"learner": {}, "best": {}, "optimizer": {}}
    for key, value in tensors.items():
        part, name = key.split("/", 1)
        parts[part][name] = value
    learner.load_state_dict(parts["learner"])
    parameters = [weight for group in optimizer.param_groups for weight in group["params"]]
    for key, value in parts["optimizer"].items():
        number, name = key.split("/")
        parameter = parameters[int(number)]
        optimizer.state[parameter][name] = _laid_out_like(parameter, value)
    curves = {name: [tuple(point) for point in curve] for name, curve in facts["curves"].items()}
    return History(facts["update"], curves, facts["best_score"], parts["best"])


def _laid_out_like(parameter: Tensor, value: Tensor) -> Tensor:
    # Fused optimisers walk raw memory, so moments must have their parameter's strides.
    if value.shape == parameter.shape:
        return torch.empty_like(parameter).copy_(value)
    return value.to(parameter.device)
