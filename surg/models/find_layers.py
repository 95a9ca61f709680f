"""Finds layers in any timm backbone by tracing a forward pass, since their names vary by family."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from surg.models.network import Encoder

TRACE_INPUT_SHAPE = (1, 32, 32, 3)
ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.SiLU, nn.Hardswish)


@dataclass(frozen=True)
class _LayerCall:
    layer: nn.Module
    input: Tensor
    output: Tensor


def _trace(
    backbone: Encoder, layer_types: tuple[type[nn.Module], ...]
) -> tuple[list[_LayerCall], list[Tensor]]:
    """Run the backbone once, and return the calls to these types of layer and the stage outputs."""
    calls: list[_LayerCall] = []

    def record(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls.append(_LayerCall(layer, inputs[0], output))

    layers = [layer for layer in backbone.modules() if isinstance(layer, layer_types)]
    hooks = [layer.register_forward_hook(record) for layer in layers]
    was_training = backbone.training
    backbone.eval()
    with torch.no_grad():
        stages = backbone(backbone.mean.new_zeros(TRACE_INPUT_SHAPE))
    backbone.train(was_training)
    for hook in hooks:
        hook.remove()
    return calls, stages


def find_final_activations(backbone: Encoder) -> list[nn.Module | None]:
    """Return the activation that ends each stage, or None for a stage that ends without one."""
    calls, stages = _trace(backbone, ACTIVATIONS)
    layer_by_output = {id(call.output): call.layer for call in calls}
    return [layer_by_output.get(id(stage)) for stage in stages]


def find_spatial_convolutions(backbone: Encoder) -> list[tuple[nn.Conv2d, nn.BatchNorm2d]]:
    """Return each convolution after the stem that is larger than 1×1, with its batch norm."""
    from timm.layers import Conv2dSame

    calls, stages = _trace(backbone, (nn.Conv2d, nn.BatchNorm2d))
    norm_by_input = {
        id(call.input): call.layer for call in calls if isinstance(call.layer, nn.BatchNorm2d)
    }
    first_stage_width = stages[0].shape[-1]  # the stem's maps are wider
    return [
        (call.layer, norm_by_input[id(call.output)])
        for call in calls
        if isinstance(call.layer, nn.Conv2d)
        and type(call.layer) in (nn.Conv2d, Conv2dSame)  # others are not linear in their weights
        and call.layer.kernel_size != (1, 1)
        and call.output.shape[-1] <= first_stage_width
        and id(call.output) in norm_by_input
    ]
