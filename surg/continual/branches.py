"""RCIL's pairs of parallel branches, which replace a convolution and its batch norm in training.

After training, each pair is folded back into that convolution and norm, with the same output.
"""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from surg.models.decoders.deeplab import ConvBlock
from surg.models.find_layers import find_spatial_convolutions
from surg.models.network import SegmentationModel


def _copy_as_branch(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> nn.Sequential:
    # A plain BatchNorm2d, since timm's may include the activation.
    plain = nn.BatchNorm2d(norm.num_features, norm.eps, norm.momentum, device=conv.weight.device)
    plain.load_state_dict(norm.state_dict())
    return nn.Sequential(OrderedDict(conv=copy.deepcopy(conv), norm=plain))


def _fused_weights(branch: nn.Sequential) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of the one convolution that equals the branch in evaluation."""
    conv: Any = branch.conv
    norm: Any = branch.norm
    weight, bias = nn.utils.fuse_conv_bn_weights(
        conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight,
        norm.bias,
    )  # fmt: skip
    return weight, bias


class BranchPair(nn.Module):
    """Two copies of a convolution and its batch norm.

    In training, each output channel is at random the first's, the second's or their mean. In
    evaluation, it is their mean.
    """

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.first = _copy_as_branch(conv, norm)
        self.second = _copy_as_branch(conv, norm)
        self._first_is_frozen = False

    def freeze_first(self) -> None:
        self._first_is_frozen = True
        self.first.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.first.train(mode and not self._first_is_frozen)
        return self

    def forward(self, maps: Tensor) -> Tensor:
        first = self.first(maps)
        second = self.second(maps)
        if not self.training:
            return torch.lerp(first, second, 0.5)
        choices = torch.randint(3, (first.shape[1], 1, 1), device=first.device, dtype=first.dtype)
        return torch.lerp(first, second, choices / 2)  # each channel's weight is 0, 0.5 or 1

    @torch.no_grad()
    def fold_into(self, conv: nn.Conv2d, norm: nn.BatchNorm2d, mean: Tensor, var: Tensor) -> None:
        """Set `conv` and `norm` so that together they give this pair's output in evaluation.

        That holds for any `mean` and `var`. If they are the output's own, per channel, `norm` also
        gives about the same in training mode, so it can be trained further.
        """
        first_weight, first_bias = _fused_weights(self.first)
        second_weight, second_bias = _fused_weights(self.second)
        bias = (first_bias + second_bias) / 2
        conv.weight.copy_((first_weight + second_weight) / 2)
        if conv.bias is not None:
            conv.bias.zero_()
        assert norm.running_mean is not None and norm.running_var is not None
        norm.running_mean.copy_(mean - bias)
        norm.running_var.copy_(var)
        norm.weight.copy_((var + norm.eps).sqrt())
        norm.bias.copy_(mean)


class ParallelBranches:
    """Replaces a model's spatial convolutions and ASPP branches with `BranchPair`s, in place.

    The ASPP's convolutions are separable. Two of those would not fold into one, so there a pair
    shares the depthwise convolution.
    """

    def __init__(self, model: SegmentationModel) -> None:
        self._model = model
        aspp_branches = model.head.get_submodule("branches").children()
        self._aspp_blocks = [block for block in aspp_branches if isinstance(block, ConvBlock)]
        self._originals = find_spatial_convolutions(model.backbone)
        self._originals += [(block.conv, block.norm) for block in self._aspp_blocks]
        self._names = {layer: name for name, layer in model.named_modules()}
        self._pairs = [BranchPair(conv, norm) for conv, norm in self._originals]
        self.second_branches = nn.ModuleList(pair.second for pair in self._pairs)
        for (conv, norm), pair in zip(self._originals, self._pairs, strict=True):
            activation = nn.Sequential(*norm.children())  # empty, unless timm's norm includes one
            model.set_submodule(self._names[conv], pair)
            model.set_submodule(self._names[norm], activation)

    def freeze_first(self) -> None:
        """Freeze each pair's first branch, and the depthwise convolutions that pairs share."""
        for pair in self._pairs:
            pair.freeze_first()
        for block in self._aspp_blocks:
            block.depthwise.requires_grad_(False)

    def fold(self, forward_passes: Iterable[object]) -> None:
        """Fold each pair into its original layers, and put those back in the model.

        Iterating over `forward_passes` must run the model on typical frames. That measures the
        statistics for the batch norms.
        """
        statistics: dict[nn.Module, list[Tensor]] = defaultdict(list)

        def measure(pair: nn.Module, inputs: object, output: Tensor) -> None:
            var_and_mean = torch.var_mean(output.float(), (0, 2, 3))
            statistics[pair].append(torch.stack(var_and_mean))

        self._model.eval()
        for pair in self._pairs:
            pair.register_forward_hook(measure)
        for _ in forward_passes:
            pass
        for (conv, norm), pair in zip(self._originals, self._pairs, strict=True):
            var, mean = torch.stack(statistics[pair]).mean(0)
            pair.fold_into(conv, norm, mean, var)
            self._model.set_submodule(self._names[conv], conv)
            self._model.set_submodule(self._names[norm], norm)
        self._model.requires_grad_(True).eval()
