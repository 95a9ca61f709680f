"""A linear decoder: one classifier on the encoder's two last maps."""

from torch import Tensor, nn

from ..cpu_ops import concat_channels
from ..network import Decoder, DecoderSpec, upsample

MAP_COUNT = 2


class LinearDecoder(Decoder):
    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__(spec)
        channels = sum(spec.in_channels[-MAP_COUNT:])
        self.norm = nn.BatchNorm2d(channels)
        self.add_classifier(channels)

    def used_maps(self, maps: list[Tensor]) -> list[Tensor]:
        return maps[-MAP_COUNT:]

    def features(self, maps: list[Tensor]) -> Tensor:
        first, *others = self.used_maps(maps)
        resized = [upsample(other, first.shape[2:]).to(first.dtype) for other in others]
        features: Tensor = self.norm(concat_channels([first, *resized]))
        return features


DECODER = LinearDecoder
