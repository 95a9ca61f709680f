"""Layer-wise learning rates, which let a pretrained encoder's early blocks change less."""

from itertools import groupby

from torch import nn

from surg.training.learner import ParameterGroup

LAYER_LISTS = (nn.ModuleList, nn.Sequential)


def layer_wise_groups(encoder: nn.Module, lr_scale: float, decay: float) -> list[ParameterGroup]:
    """Group the encoder's parameters, so that each block's rate is `decay` times the next one's.

    Whatever comes before the first block, such as a patch embedding, counts as one more block.
    Any other layer goes with the block before it.
    """
    parameters = list(encoder.parameters())
    if decay == 1 or not parameters:
        return [ParameterGroup(parameters, lr_scale)]
    blocks = _find_blocks(encoder)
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


def _find_blocks(module: nn.Module) -> list[nn.Module]:
    """Return the transformer or residual blocks of all stages, in order.

    A block is an innermost item of a list of layers that has several weight matrices.
    """
    blocks = []
    for child in module.children():
        inner_blocks = _find_blocks(child)
        matrix_count = sum(weight.ndim > 1 for weight in child.parameters())
        if inner_blocks:
            blocks += inner_blocks
        elif isinstance(module, LAYER_LISTS) and matrix_count > 1:
            blocks.append(child)
    return blocks
