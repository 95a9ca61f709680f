"""Layer-wise learning rates, which let a pretrained encoder's early blocks change less."""

from itertools import groupby

from torch import nn

from surg.training.learner import ParameterGroup


def layer_wise_groups(encoder: nn.Module, lr_scale: float, decay: float) -> list[ParameterGroup]:
    """Group the encoder's parameters, so that each block's rate is `decay` times the next one's.

    The blocks are those of its longest list of layers. Whatever comes before them, such as a patch
    embedding, counts as one more block. Whatever follows them goes with the last.
    """
    parameters = list(encoder.parameters())
    if decay == 1 or not parameters:
        return [ParameterGroup(parameters, lr_scale)]
    lists = [
        layer for layer in encoder.modules() if isinstance(layer, nn.ModuleList | nn.Sequential)
    ]
    blocks = max(lists, key=len, default=[])
    block_depths = {
        parameter: depth
        for depth, block in enumerate(blocks, start=1)
        for parameter in block.parameters()
    }
    depths = {}
    depth = 0
    for parameter in parameters:
        depth = block_depths.get(parameter, depth)
        depths[parameter] = depth
    return [
        ParameterGroup(list(group), lr_scale * decay ** (len(blocks) - depth))
        for depth, group in groupby(parameters, depths.__getitem__)
    ]
