"""DeepLabv3+ on a timm backbone.

Promoted models carry a copy of this file, so it imports nothing of surg.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
DETAIL_CHANNELS = 48


@dataclass
class Output:
    stages: list[Tensor]  # the backbone's four stage outputs, finest first
    context: Tensor  # the ASPP's output
    features: Tensor  # what the classifier reads, at stride 4
    coarse_logits: Tensor  # float32, at stride 4
    size: tuple[int, int]  # of the input

    @cached_property
    def logits(self) -> Tensor:
        return upsample(self.coarse_logits.contiguous(), self.size)


def upsample(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(maps, size, mode="bilinear", align_corners=False)


def best_channels(coarse_logits: Tensor, size: tuple[int, int]) -> Tensor:
    """The winning channel of each pixel at `size`."""
    # On a CPU, `argmax` over this axis takes twenty times as long as `max`.
    return upsample(coarse_logits.contiguous(), size).max(1).indices.to(torch.uint8)


def _join(parts: list[Tensor]) -> Tensor:
    """Concatenate channels. A part's gradient is a slice, which on a CPU misses every fast kernel
    behind it, unless it is first packed with channels last."""
    for part in parts:
        if part.requires_grad and part.is_cpu:
            part.register_hook(lambda grad: grad.contiguous(memory_format=torch.channels_last))
    return torch.cat(parts, 1)


class Backbone(nn.Module):
    """Takes uint8 frames (batch × height × width × RGB); gives four maps, down to stride 16."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, weights_file: str | None = None) -> None:
        import timm  # takes seconds, and scoring a head on cached features does without it

        super().__init__()
        self.name = name
        network: Any = timm.create_model(
            name,
            pretrained=weights_file is not None,
            pretrained_cfg_overlay={"file": weights_file, "custom_load": False},
            features_only=True,
            output_stride=16,
            out_indices=(1, 2, 3, 4),
        )
        self.network = network
        self.channels: list[int] = network.feature_info.channels()
        statistics: dict[str, Any] = network.pretrained_cfg
        for key, default in (("mean", IMAGENET_MEAN), ("std", IMAGENET_STD)):
            self.register_buffer(key, 255 * torch.tensor(statistics.get(key, default)))

    def forward(self, images: Tensor) -> list[Tensor]:
        return list(self.network(((images - self.mean) / self.std).permute(0, 3, 1, 2)))


class Block(nn.Module):
    """A 1×1 convolution or, given a dilation, a separable 3×3 one; then batch norm and ReLU."""

    def __init__(self, inputs: int, outputs: int, dilation: int | None = None) -> None:
        super().__init__()
        self.depthwise: nn.Module = (
            nn.Identity()
            if dilation is None
            else nn.Conv2d(inputs, inputs, 3, 1, dilation, dilation, groups=inputs, bias=False)
        )
        self.conv = nn.Conv2d(inputs, outputs, 1, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, maps: Tensor) -> Tensor:
        return F.relu(self.norm(self.conv(self.depthwise(maps))), inplace=True)


class Head(nn.Module):
    """ASPP, decoder and classifier: all that rebalancing trains."""

    def __init__(
        self, fine: int, coarse: int, channels: int, rates: list[int], class_count: int
    ) -> None:
        super().__init__()
        self._shape = {"fine": fine, "coarse": coarse, "channels": channels, "rates": list(rates)}
        self.branches = nn.ModuleList(Block(coarse, channels, rate) for rate in (None, *rates))
        self.pooled = nn.Conv2d(coarse, channels, 1)
        self.project = Block(channels * (len(rates) + 2), channels)
        self.smooth = Block(channels, channels, 1)
        self.detail = Block(fine, DETAIL_CHANNELS)
        self.decode = Block(channels + DETAIL_CHANNELS, channels, 1)
        self.classifier = nn.Conv2d(channels, class_count, 1)

    @property
    def architecture(self) -> dict[str, Any]:
        """The arguments that rebuild this head."""
        return self._shape | {"class_count": self.classifier.out_channels}

    def forward(self, stages: list[Tensor], size: tuple[int, int]) -> Output:
        """Only the first and the last of `stages` are read."""
        fine, coarse = stages[0], stages[-1]
        branches = [branch(coarse) for branch in self.branches]
        pooled = F.relu(self.pooled(coarse.mean((2, 3), keepdim=True)))
        branches.append(torch.zeros_like(branches[0]) + pooled)  # `expand` would lose the layout
        context = self.project(_join(branches))
        enlarged = upsample(self.smooth(context), fine.shape[2:])
        detail = self.detail(fine)
        features = self.decode(_join([enlarged.to(detail.dtype), detail]))
        return Output(stages, context, features, self.classifier(features).float(), size)


class DeepLab(nn.Module):
    def __init__(self, backbone: Backbone, head: Head) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Output:
        output: Output = self.head(self.backbone(images), (images.shape[1], images.shape[2]))
        return output
