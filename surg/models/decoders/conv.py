"""A light convolutional decoder. Classes come from the coarse maps, and edges from the first."""

import torch.nn.functional as F
from torch import Tensor, nn

from ..network import Decoder, DecoderSpec, upsample


def _conv_block(channels: int, dilation: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels, channels, 3, padding=dilation, dilation=dilation, bias=False),
        nn.BatchNorm2d(channels),
        nn.ReLU(inplace=True),
    )


class ConvDecoder(Decoder):
    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__(spec)
        fine, *coarse = spec.in_channels
        width = spec.channels
        fine_width = max(width // 2, 4)  # the fine map has many more cells
        self.projections = nn.ModuleList(
            nn.Conv2d(channels, width, 1, bias=False) for channels in coarse or [fine]
        )
        self.norm = nn.BatchNorm2d(width)
        self.blocks = nn.ModuleList([_conv_block(width, 1), _conv_block(width, 2)])
        self.reduce = nn.Conv2d(width, fine_width, 1)
        self.detail = nn.Conv2d(fine, fine_width, 3, padding=1, bias=False)
        self.add_classifier(fine_width)

    def features_with_context(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        fine, *coarse = maps
        context, *coarser = [
            project(feature_map)
            for project, feature_map in zip(self.projections, coarse or [fine], strict=True)
        ]
        for projected in coarser:
            if projected.shape != context.shape:
                projected = upsample(projected, context.shape[2:])
            context = context + projected
        context = F.relu(self.norm(context))
        for block in self.blocks:
            context = context + block(context)

        upsampled = upsample(self.reduce(context), fine.shape[2:])
        features = F.relu(upsampled + self.detail(fine), inplace=True)
        return features, context


DECODER = ConvDecoder
