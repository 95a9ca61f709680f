"""DeepLabv3+'s decoder: an ASPP on the last map, and a skip connection from the first."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..cpu_ops import concat_channels
from ..network import Decoder, DecoderSpec, upsample

DETAIL_CHANNELS = 48  # of the skip connection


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
class DeepLabDecoder(Decoder):
    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__(spec)
        fine = spec.in_channels[0]
        coarse = spec.in_channels[-1]
        channels = spec.channels
        rates = spec.aspp_rates
        # The ASPP: a 1×1 branch, a dilated branch per rate, and global pooling.
        self.branches = nn.ModuleList(ConvBlock(coarse, channels, rate) for rate in (None, *rates))
        self.pooled = nn.Conv2d(coarse, channels, 1)
        self.project = ConvBlock(channels * (len(rates) + 2), channels)
        # The decoder. The layers' names are those of stored weights.
        self.smooth = ConvBlock(channels, channels, dilation=1)
        self.detail = ConvBlock(fine, DETAIL_CHANNELS)
        self.decode = ConvBlock(channels + DETAIL_CHANNELS, channels, dilation=1)
        self.add_classifier(channels)

    def used_maps(self, maps: list[Tensor]) -> list[Tensor]:
        return [maps[0], maps[-1]]

    def features_with_context(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        fine, coarse = self.used_maps(maps)

        branches = [branch(coarse) for branch in self.branches]
        global_mean = coarse.mean((2, 3), keepdim=True)  # batch × channels × 1 × 1
        pooled = F.relu(self.pooled(global_mean))
        # Broadcasting by addition keeps the memory format, which `expand` would lose.
        branches.append(torch.zeros_like(branches[0]) + pooled)
        context = self.project(concat_channels(branches))

        upsampled = upsample(self.smooth(context), fine.shape[2:])
        detail = self.detail(fine)
        features = self.decode(concat_channels([upsampled.to(detail.dtype), detail]))
        return features, context


DECODER = DeepLabDecoder
