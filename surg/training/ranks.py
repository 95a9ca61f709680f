"""Data-parallel training. Ranks share out each global batch, and get the update that one would.

Without a process group, everything here does nothing.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from surg.errors import UserError


class RankLostError(ConnectionError):
    """Another rank has gone. The fault is not this one's, and the stage can be tried again."""


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_rank_zero() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


@contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise RankLostError(str(error)) from error


def broadcast_object[T](value: T) -> T:
    if world_size() == 1:
        return value
    box = [value]
    with _together():
        dist.broadcast_object_list(box, 0)
    return box[0]


def own_rows(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    if (ranks := world_size()) == 1:
        return batch
    if uneven := [len(tensor) for tensor in batch.values() if len(tensor) % ranks]:
        raise UserError(
            f"A batch of {uneven[0]} cannot be shared evenly by {ranks} workers. "
            "Change batch_size or --workers."
        )
    return {name: tensor.chunk(ranks)[dist.get_rank()] for name, tensor in batch.items()}


def rank_mean(value: Tensor) -> Tensor:
    """The mean over ranks, without a gradient."""
    if world_size() == 1:
        return value
    total = value.detach().to(torch.promote_types(value.dtype, torch.float32), copy=True)
    with _together():
        dist.all_reduce(total)
    return total / world_size()


def copy_leader_state(module: nn.Module) -> None:
    """Ranks that prepared alike can still differ, by a GPU's rounding."""
    if world_size() > 1:
        with _together():
            for tensor in module.state_dict().values():
                dist.broadcast(dense := tensor.contiguous(), 0)
                tensor.copy_(dense)


def average_gradients(parameters: Iterable[Tensor]) -> None:
    """Every rank must have gradients for the same parameters."""
    if world_size() == 1:
        return
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    means = rank_mean(torch.cat([gradient.flatten() for gradient in gradients]))
    for gradient, mean in zip(gradients, means.split([g.numel() for g in gradients]), strict=True):
        gradient.copy_(mean.view(gradient.shape))


class _SharedMean(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor) -> Tensor:
        return rank_mean(value)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return rank_mean(gradient)


def _shared_batch_norm(layer: nn.BatchNorm2d, maps: Tensor) -> Tensor:
    if not layer.training:
        return type(layer).forward(layer, maps)
    exact = maps.to(torch.promote_types(maps.dtype, torch.float32))
    mean = _SharedMean.apply(exact.mean((0, 2, 3), keepdim=True))
    variance = _SharedMean.apply((exact - mean).square().mean((0, 2, 3), keepdim=True))
    count = world_size() * maps.numel() // maps.shape[1]
    assert layer.running_mean is not None and layer.running_var is not None
    assert layer.num_batches_tracked is not None and layer.momentum is not None
    layer.running_mean.lerp_(mean.detach().flatten(), layer.momentum)
    layer.running_var.lerp_(variance.detach().flatten() * count / (count - 1), layer.momentum)
    layer.num_batches_tracked += 1
    scale = layer.weight[:, None, None] * (variance + layer.eps).rsqrt()
    normalised: Tensor = ((exact - mean) * scale + layer.bias[:, None, None]).to(maps.dtype)
    if hasattr(layer, "act"):  # timm's batch norm with a built-in activation
        return layer.act(layer.drop(normalised))  # type: ignore[operator]
    return normalised


@contextmanager
def shared_batch_norm(module: nn.Module) -> Iterator[None]:
    """Normalise over the global batch. torch's SyncBatchNorm has no CPU form."""
    layers = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]
    shared = layers if world_size() > 1 else []
    for layer in shared:
        layer.forward = partial(_shared_batch_norm, layer)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for layer in shared:
            del layer.forward
