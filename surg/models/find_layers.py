"""Finding layers of any timm backbone by what they feed, since each family names them otherwise."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from surg.models.deeplab import Backbone

PROBE_SHAPE = (1, 32, 32, 3)
ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.SiLU, nn.Hardswish)


@dataclass(frozen=True)
class _Call:
    layer: nn.Module
    taken: Tensor
    given: Tensor


def _trace(
    backbone: Backbone, kinds: tuple[type[nn.Module], ...]
) -> tuple[list[_Call], list[Tensor]]:
    """The calls of such layers in one pass, and the pass's stage outputs."""
    calls: list[_Call] = []

    def note(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls.append(_Call(layer, inputs[0], output))

    layers = [layer for layer in backbone.modules() if isinstance(layer, kinds)]
    hooks = [layer.register_forward_hook(note) for layer in layers]
    was_training = backbone.training
    with torch.no_grad():
        stages = backbone.eval()(backbone.mean.new_zeros(PROBE_SHAPE))
    backbone.train(was_training)
    for hook in hooks:
        hook.remove()
    return calls, stages


def closing_activations(backbone: Backbone) -> list[nn.Module | None]:
    """The activation that ends each stage, or None where it ends without one."""
    calls, stages = _trace(backbone, ACTIVATIONS)
    makers = {id(call.given): call.layer for call in calls}
    return [makers.get(id(stage)) for stage in stages]


def spatial_convolutions(backbone: Backbone) -> list[tuple[nn.Conv2d, nn.BatchNorm2d]]:
    """Each convolution past the stem that is wider than 1×1, with the batch norm that it feeds."""
    from timm.layers import Conv2dSame

    calls, stages = _trace(backbone, (nn.Conv2d, nn.BatchNorm2d))
    norms = {id(call.taken): call.layer for call in calls if isinstance(call.layer, nn.BatchNorm2d)}
    return [
        (call.layer, norms[id(call.given)])
        for call in calls
        if isinstance(call.layer, nn.Conv2d)
        and type(call.layer) in (nn.Conv2d, Conv2dSame)  # others are not linear in their weights
        and call.layer.kernel_size != (1, 1)
        and call.given.shape[-1] <= stages[0].shape[-1]
        and id(call.given) in norms
    ]
