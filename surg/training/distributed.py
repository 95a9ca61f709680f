"""Data-parallel training. Ranks split each batch, and compute the update that one process would.

Without a process group, every function here leaves its input as it is.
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
    """Another rank has died. This one is not at fault, and the stage can be retried."""


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_rank_zero() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


@contextmanager
def _detect_lost_rank() -> Iterator[None]:
    """Turn the failure of a collective operation into a RankLostError."""
    try:
        yield
    except torch.OutOfMemoryError:  # also a RuntimeError, but this rank's own
        raise
    except RuntimeError as error:
        raise RankLostError(str(error)) from error


def broadcast_object[T](value: T) -> T:
    """Return rank 0's value on every rank."""
    if world_size() == 1:
        return value
    objects = [value]
    with _detect_lost_rank():
        dist.broadcast_object_list(objects, 0)
    return objects[0]


def broadcast_state(module: nn.Module) -> None:
    """Copy rank 0's state dict to every rank, since GPUs can round initial weights differently."""
    if world_size() == 1:
        return
    with _detect_lost_rank():
        for tensor in module.state_dict().values():
            contiguous = tensor.contiguous()
            dist.broadcast(contiguous, 0)
            tensor.copy_(contiguous)


def shard_batch(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return this rank's rows of a global batch."""
    rank_count = world_size()
    if rank_count == 1:
        return batch
    for tensor in batch.values():
        if len(tensor) % rank_count:
            raise UserError(
                f"A batch of {len(tensor)} cannot be shared evenly by {rank_count} workers. "
                "Change batch_size or --workers."
            )
    return {name: tensor.chunk(rank_count)[dist.get_rank()] for name, tensor in batch.items()}


def _at_least_float32(tensor: Tensor, *, copy: bool = False) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=copy)


def mean_over_ranks(value: Tensor) -> Tensor:
    """Return the mean of a tensor over all ranks. With several ranks, it has no gradient."""
    if world_size() == 1:
        return value
    total = _at_least_float32(value.detach(), copy=True)
    with _detect_lost_rank():
        dist.all_reduce(total)
    return total / world_size()


# DistributedDataParallel was 2-8% faster on a CPU, but it changes the results of three ranks.
class GradientAverager:
    """Averages float32 gradients over all ranks, with one all-reduce per update."""

    def __init__(self, device: torch.device) -> None:
        # Reused, since on a CPU a new buffer this large costs many page faults.
        self._buffer = torch.empty(0, device=device)

    def average(self, parameters: Iterable[Tensor]) -> None:
        """Average the gradients in place. Every rank must have them for the same parameters."""
        if world_size() == 1:
            return
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        sizes = [gradient.numel() for gradient in gradients]
        parts = self._buffer.resize_(sum(sizes)).split(sizes)
        for gradient, part in zip(gradients, parts, strict=True):
            part.view(gradient.shape).copy_(gradient)
        with _detect_lost_rank():
            dist.all_reduce(self._buffer)
        self._buffer /= world_size()
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part.view(gradient.shape))


class _DifferentiableRankMean(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor) -> Tensor:
        return mean_over_ranks(value)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return mean_over_ranks(gradient)


def sum_over_ranks(value: Tensor) -> Tensor:
    """Return the sum of a tensor over all ranks, with its gradient."""
    return value if world_size() == 1 else _DifferentiableRankMean.apply(value) * world_size()


def _sync_batch_norm_forward(layer: nn.BatchNorm2d, maps: Tensor) -> Tensor:
    """Do what the layer's `forward` does, with the statistics of all ranks' maps."""
    if not layer.training:
        return type(layer).forward(layer, maps)
    assert layer.running_mean is not None and layer.running_var is not None
    assert layer.num_batches_tracked is not None and layer.momentum is not None

    values = _at_least_float32(maps)
    local_mean = values.mean((0, 2, 3), keepdim=True)  # 1 × channels × 1 × 1
    mean = _DifferentiableRankMean.apply(local_mean)
    local_variance = (values - mean).square().mean((0, 2, 3), keepdim=True)
    variance = _DifferentiableRankMean.apply(local_variance)

    count = world_size() * maps.numel() // maps.shape[1]  # values per channel
    unbiased_variance = variance.detach().flatten() * count / (count - 1)
    layer.running_mean.lerp_(mean.detach().flatten(), layer.momentum)
    layer.running_var.lerp_(unbiased_variance, layer.momentum)
    layer.num_batches_tracked += 1

    scale = layer.weight[:, None, None] * (variance + layer.eps).rsqrt()
    normalised: Tensor = ((values - mean) * scale + layer.bias[:, None, None]).to(maps.dtype)
    if hasattr(layer, "act"):  # timm's batch norm with a built-in activation
        return layer.act(layer.drop(normalised))  # type: ignore[operator]
    return normalised


@contextmanager
def sync_batch_norm(module: nn.Module) -> Iterator[None]:
    """Make the module's batch norms use the global batch. torch's SyncBatchNorm needs a GPU."""
    layers = []
    if world_size() > 1:
        layers = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]
    for layer in layers:
        layer.forward = partial(_sync_batch_norm_forward, layer)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
