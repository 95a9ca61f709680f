"""A quicker weight gradient for the ASPP's dilated depthwise convolutions.

On a CPU, oneDNN has no tuned kernel for it, and it would take a large part of a head's update.
"""

from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _overlap(offset: int, side: int) -> tuple[slice, slice]:
    """The outputs whose tap at `offset` lies inside the map, and the inputs that they read."""
    length = max(0, side - abs(offset))
    written, read = max(0, -offset), max(0, offset)
    return slice(written, written + length), slice(read, read + length)


class _OnFrozenMaps(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor, dilation: int) -> Tensor:
        context.save_for_backward(maps)
        context.dilation = dilation
        return F.conv2d(maps, weight, None, 1, dilation, dilation, len(weight))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        maps, gradient = (t.permute(0, 2, 3, 1).float() for t in (*context.saved_tensors, gradient))
        offsets = (-context.dilation, 0, context.dilation)
        rows, columns = ([_overlap(at, side) for at in offsets] for side in maps.shape[1:3])
        taps = [
            (gradient[:, y, x] * maps[:, read_y, read_x]).sum((0, 1, 2))
            for (y, read_y), (x, read_x) in product(rows, columns)
        ]
        return None, torch.stack(taps, 1).view(-1, 1, 3, 3), None


def _forward(layer: nn.Conv2d, maps: Tensor) -> Tensor:
    if maps.requires_grad or not maps.is_cpu:
        return nn.Conv2d.forward(layer, maps)
    output: Tensor = _OnFrozenMaps.apply(maps, layer.weight, layer.dilation[0])
    return output


def speed_up_depthwise(head: nn.Module) -> None:
    """The head's outputs and saved weights stay as they are."""
    for layer in head.modules():
        if isinstance(layer, nn.Conv2d) and layer.groups > 1 and layer.dilation[0] > 1:
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]
