"""DeepLabv3+ on a timm backbone.

Promoted models carry a copy of this file and of `cpu_ops`, so it imports nothing else of surg.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cpu_ops import argmax_channels, concat_channels, to_channels_first, use_channels_last

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
DETAIL_CHANNELS = 48  # of the decoder's skip connection


@dataclass
class Output:
    """The maps of one forward pass. Each is batch × channels × height × width."""

    stages: list[Tensor]  # the backbone's four stage outputs, finest first
    context: Tensor  # the ASPP's output, at stride 16
    features: Tensor  # the classifier's input, at stride 4
    coarse_logits: Tensor  # the classifier's output in float32, at stride 4
    size: tuple[int, int]  # the height and width of `logits`, usually the input's

    @cached_property
    def logits(self) -> Tensor:
        """Return the logits at full size. They are upsampled on first use."""
        return upsample_logits(self.coarse_logits, self.size)


def upsample(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(maps, size, mode="bilinear", align_corners=False)


def upsample_logits(coarse_logits: Tensor, size: tuple[int, int]) -> Tensor:
    return upsample(to_channels_first(coarse_logits), size)


def upsampled_argmax(coarse_logits: Tensor, size: tuple[int, int]) -> Tensor:
    """Upsample the logits, and return each pixel's highest channel (batch × height × width)."""
    logits = upsample_logits(coarse_logits, size)
    return argmax_channels(logits).to(torch.uint8)


class Backbone(nn.Module):
    """A timm feature extractor with output stride 16, which normalises its own input."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, weights_file: str | None = None) -> None:
        import timm  # takes seconds, and scoring a head on cached features does not need it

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
        mean = network.pretrained_cfg.get("mean", IMAGENET_MEAN)
        std = network.pretrained_cfg.get("std", IMAGENET_STD)
        self.register_buffer("mean", 255 * torch.tensor(mean))
        self.register_buffer("std", 255 * torch.tensor(std))

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return four feature maps, finest first, for uint8 frames (batch × height × width × 3)."""
        normalised = (images - self.mean) / self.std
        return list(self.network(normalised.permute(0, 3, 1, 2)))


class ConvBlock(nn.Module):
    """A 1×1 convolution or, given a dilation, a separable 3×3 one; then batch norm and ReLU."""

    def __init__(self, in_channels: int, out_channels: int, dilation: int | None = None) -> None:
        super().__init__()
        self.depthwise: nn.Module = nn.Identity()
        if dilation is not None:
            self.depthwise = nn.Conv2d(
                in_channels,
                in_channels,
                kernel_size=3,
                padding=dilation,
                dilation=dilation,
                groups=in_channels,
                bias=False,
            )
        self.conv = nn.Conv2d(in_channels, out_channels, 1, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, maps: Tensor) -> Tensor:
        maps = self.conv(self.depthwise(maps))
        return F.relu(self.norm(maps), inplace=True)


# segmentation-models-pytorch's decoder is no faster, and upsamples differently, changing outputs.
class Head(nn.Module):
    """The ASPP, decoder and classifier. Rebalancing trains these, and not the backbone.

    The arguments' names are stored with the weights.

    Args:
        fine: Channels of the backbone's first map, at stride 4.
        coarse: Channels of the backbone's last map, at stride 16.
        channels: Width of the ASPP and the decoder.
        rates: Dilations of the ASPP's branches.
        class_count: Output channels, including background.
    """

    def __init__(
        self, fine: int, coarse: int, channels: int, rates: list[int], class_count: int
    ) -> None:
        super().__init__()
        self._sizes = {"fine": fine, "coarse": coarse, "channels": channels, "rates": list(rates)}
        # The ASPP: a 1×1 branch, a dilated branch per rate, and global pooling.
        self.branches = nn.ModuleList(ConvBlock(coarse, channels, rate) for rate in (None, *rates))
        self.pooled = nn.Conv2d(coarse, channels, 1)
        self.project = ConvBlock(channels * (len(rates) + 2), channels)
        # The decoder.
        self.smooth = ConvBlock(channels, channels, dilation=1)
        self.detail = ConvBlock(fine, DETAIL_CHANNELS)
        self.decode = ConvBlock(channels + DETAIL_CHANNELS, channels, dilation=1)
        self.classifier = nn.Conv2d(channels, class_count, 1)

    @property
    def architecture(self) -> dict[str, Any]:
        """Return the arguments that rebuild this head."""
        return self._sizes | {"class_count": self.classifier.out_channels}

    def forward(self, stages: list[Tensor], size: tuple[int, int]) -> Output:
        """Decode the first and the last of the backbone's maps. The others are not read."""
        fine, coarse = stages[0], stages[-1]

        branches = [branch(coarse) for branch in self.branches]
        global_mean = coarse.mean((2, 3), keepdim=True)  # batch × channels × 1 × 1
        pooled = F.relu(self.pooled(global_mean))
        # Broadcasting by addition keeps the memory format, which `expand` would lose.
        branches.append(torch.zeros_like(branches[0]) + pooled)
        context = self.project(concat_channels(branches))

        upsampled = upsample(self.smooth(context), fine.shape[2:])
        detail = self.detail(fine)
        features = self.decode(concat_channels([upsampled.to(detail.dtype), detail]))
        coarse_logits = self.classifier(features).float()
        return Output(stages, context, features, coarse_logits, size)


class DeepLab(nn.Module):
    def __init__(self, backbone: Backbone, head: Head) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        use_channels_last(self)

    def forward(self, images: Tensor) -> Output:
        """Segment uint8 frames (batch × height × width × 3)."""
        size = (images.shape[1], images.shape[2])
        output: Output = self.head(self.backbone(images), size)
        return output
