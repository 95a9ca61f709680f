import copy

import pytest
import torch

from surg.models.decoders.deeplab import ConvBlock
from surg.training.cpu_tuning import speed_up_depthwise


@pytest.mark.parametrize("dilation", [2, 6, 18])  # the largest reaches beyond the map
@pytest.mark.parametrize("frozen_input", [True, False])
def test_the_fast_depthwise_convolution_matches_autograd(dilation, frozen_input):
    torch.manual_seed(dilation)
    plain = ConvBlock(5, 3, dilation)
    fast = copy.deepcopy(plain)
    speed_up_depthwise(fast)
    maps = torch.randn(2, 5, 5, 9, requires_grad=not frozen_input)

    def output_and_gradients(layer):
        output = layer(maps)
        inputs = [layer.weight] if frozen_input else [layer.weight, maps]
        return output, torch.autograd.grad(output.sin().sum(), inputs)

    output, gradients = output_and_gradients(fast.depthwise)
    torch.testing.assert_close((output, gradients), output_and_gradients(plain.depthwise))
    assert ("FrozenInputDepthwise" in output.grad_fn.name()) == frozen_input
