"""Two parallel convolution-and-norm branches, which fold exactly into the one that they replace."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from surg.models.deeplab import ConvBlock, DeepLab
from surg.models.find_layers import find_spatial_convolutions


def _branch(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> nn.Sequential:
    # A plain norm, since timm's may hold the activation too.
    plain = nn.BatchNorm2d(norm.num_features, norm.eps, norm.momentum, device=conv.weight.device)
    plain.load_state_dict(norm.state_dict())
    return nn.Sequential(OrderedDict(conv=copy.deepcopy(conv), norm=plain))


def _as_convolution(branch: nn.Sequential) -> tuple[Tensor, Tensor]:
    """The weight and bias of the one convolution that a branch is in evaluation."""
    conv: Any = branch.conv
    norm: Any = branch.norm
    weight, bias = nn.utils.fuse_conv_bn_weights(
        conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight,
        norm.bias,
    )  # fmt: skip
    return weight, bias


class TwoBranches(nn.Module):
    """Per channel, training takes the first, the second or their mean; evaluation, their mean."""

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.first, self.second = _branch(conv, norm), _branch(conv, norm)
        self._first_is_frozen = False

    def freeze_first(self) -> None:
        self._first_is_frozen = True
        self.first.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.first.train(mode and not self._first_is_frozen)
        return self

    def forward(self, maps: Tensor) -> Tensor:
        first, second = self.first(maps), self.second(maps)
        if not self.training:
            return torch.lerp(first, second, 0.5)
        halves = torch.randint(3, (first.shape[1], 1, 1), device=first.device, dtype=first.dtype)
        return torch.lerp(first, second, halves / 2)

    @torch.no_grad()
    def fold_into(self, conv: nn.Conv2d, norm: nn.BatchNorm2d, mean: Tensor, var: Tensor) -> None:
        """Exact for any `mean` and `var`. With the output's own, `norm` can also go on training."""
        pairs = zip(_as_convolution(self.first), _as_convolution(self.second), strict=True)
        weight, bias = ((first + second) / 2 for first, second in pairs)
        assert norm.running_mean is not None and norm.running_var is not None
        conv.weight.copy_(weight)
        if conv.bias is not None:
            conv.bias.zero_()
        norm.running_mean.copy_(mean - bias)
        norm.running_var.copy_(var)
        norm.weight.copy_((var + norm.eps).sqrt())
        norm.bias.copy_(mean)


class Branching:
    """Gives a model two branches in its blocks' spatial convolutions and in its ASPP's branches.

    The ASPP's convolutions are separable. Two of them would not fold into one, so their
    branches share the depthwise half.
    """

    def __init__(self, model: DeepLab) -> None:
        self._model = model
        self._blocks = [block for block in model.head.branches if isinstance(block, ConvBlock)]
        self._plain = find_spatial_convolutions(model.backbone)
        self._plain += [(block.conv, block.norm) for block in self._blocks]
        self._names = {layer: name for name, layer in model.named_modules()}
        self._pairs = [TwoBranches(conv, norm) for conv, norm in self._plain]
        self.second_branches = nn.ModuleList(pair.second for pair in self._pairs)
        for (conv, norm), pair in zip(self._plain, self._pairs, strict=True):
            model.set_submodule(self._names[conv], pair)
            model.set_submodule(self._names[norm], nn.Sequential(*norm.children()))

    def freeze_first(self) -> None:
        for pair in self._pairs:
            pair.freeze_first()
        for block in self._blocks:
            block.depthwise.requires_grad_(False)

    def fold(self, passes: Iterable[object]) -> None:
        """Make the model plain again. Iterating over `passes` must run it on typical frames."""
        moments: dict[nn.Module, list[Tensor]] = defaultdict(list)

        def measure(pair: nn.Module, inputs: object, output: Tensor) -> None:
            moments[pair].append(torch.stack(torch.var_mean(output.float(), (0, 2, 3))))

        self._model.eval()
        for pair in self._pairs:
            pair.register_forward_hook(measure)
        for _ in passes:
            pass
        for (conv, norm), pair in zip(self._plain, self._pairs, strict=True):
            var, mean = torch.stack(moments[pair]).mean(0)
            pair.fold_into(conv, norm, mean, var)
            self._model.set_submodule(self._names[conv], conv)
            self._model.set_submodule(self._names[norm], norm)
        self._model.requires_grad_(True).eval()
