"""Speed-ups on a CPU: the thread count, malloc's options, and a faster depthwise weight gradient.

The tuning that promoted models carry is in `surg.models.cpu_ops`.
"""

import ctypes
import platform
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from surg.cores import usable_cores

# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_THRESHOLD = -3
MIB = 2**20


def limit_threads() -> None:
    """Lower the thread counts of torch and BLAS to the cores that this process may use.

    By default both ignore a container's CPU limit, and spend it on threads that wait for others.
    """
    cores = usable_cores()
    if torch.get_num_threads() > cores:
        torch.set_num_threads(cores)
        threadpool_limits(cores, user_api="blas")


def reuse_freed_memory() -> None:
    """Make glibc's malloc keep freed blocks for reuse.

    By default it returns large blocks to the system at once. The page faults of taking them back
    cost a small network a third of its time.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, 512 * MIB)
    libc.mallopt(M_TOP_PAD, 64 * MIB)
    libc.mallopt(M_MMAP_THRESHOLD, 32 * MIB)


def speed_up_depthwise(head: nn.Module) -> None:
    """Give the head's dilated depthwise convolutions a faster weight gradient.

    oneDNN has no tuned kernel for it, so it would take a large part of each update. This applies
    on a CPU when the backbone is frozen. The head's outputs and state dict do not change.
    """
    for layer in head.modules():
        if isinstance(layer, nn.Conv2d) and layer.groups > 1 and layer.dilation[0] > 1:
            layer.forward = partial(_depthwise_forward, layer)  # type: ignore[method-assign]


def _depthwise_forward(layer: nn.Conv2d, maps: Tensor) -> Tensor:
    if maps.requires_grad or not maps.is_cpu:
        return nn.Conv2d.forward(layer, maps)
    output: Tensor = _FrozenInputDepthwise.apply(maps, layer.weight, layer.dilation[0])
    return output


class _FrozenInputDepthwise(torch.autograd.Function):
    """A dilated 3×3 depthwise convolution whose input needs no gradient."""

    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor, dilation: int) -> Tensor:
        context.save_for_backward(maps)
        context.dilation = dilation
        return F.conv2d(maps, weight, padding=dilation, dilation=dilation, groups=len(weight))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        (maps,) = context.saved_tensors
        maps = maps.permute(0, 2, 3, 1).float()  # batch × height × width × channels
        gradient = gradient.permute(0, 2, 3, 1).float()
        height, width = maps.shape[1:3]
        offsets = (-context.dilation, 0, context.dilation)
        rows = [_valid_range(offset, height) for offset in offsets]
        columns = [_valid_range(offset, width) for offset in offsets]
        # For each of the kernel's nine positions, one value per channel.
        position_gradients = [
            (gradient[:, out_y, out_x] * maps[:, in_y, in_x]).sum((0, 1, 2))
            for (out_y, in_y), (out_x, in_x) in product(rows, columns)
        ]
        weight_gradient = torch.stack(position_gradients, 1).view(-1, 1, 3, 3)
        return None, weight_gradient, None


def _valid_range(offset: int, side: int) -> tuple[slice, slice]:
    """Return the outputs whose input at `offset` is not padding, and those inputs."""
    length = max(0, side - abs(offset))
    first_output = max(0, -offset)
    first_input = max(0, offset)
    return slice(first_output, first_output + length), slice(first_input, first_input + length)
