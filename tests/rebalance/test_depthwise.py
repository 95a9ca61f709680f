import copy

import pytest
import torch

from surg.models.deeplab import Block
from surg.rebalance.depthwise import speed_up_depthwise


@pytest.mark.parametrize("dilation", [2, 6, 18])  # the largest reaches beyond the map
@pytest.mark.parametrize("frozen", [True, False])
def test_outputs_and_gradients_are_autograds(dilation, frozen):
    torch.manual_seed(dilation)
    plain = Block(5, 3, dilation)
    quick = copy.deepcopy(plain)
    speed_up_depthwise(quick)
    maps = torch.randn(2, 5, 5, 9, requires_grad=not frozen)
    results = []
    for block in (plain, quick):
        output = block.depthwise(maps)
        wanted = [block.depthwise.weight] + [maps] * (not frozen)
        results.append((output, torch.autograd.grad(output.sin().sum(), wanted)))
    torch.testing.assert_close(*results)
    assert ("Frozen" in results[1][0].grad_fn.name()) == frozen
