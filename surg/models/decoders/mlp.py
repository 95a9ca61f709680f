"""A decoder with one hidden layer, which classifies each cell of the encoder's two last maps."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cpu_ops import OneDNNLinear
from ..network import Decoder, DecoderSpec, upsample

MAP_COUNT = 2


class MLPDecoder(Decoder):
    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__(spec)
        self.hidden = OneDNNLinear(sum(spec.in_channels[-MAP_COUNT:]), spec.channels)
        self.add_classifier(spec.channels)

    def used_maps(self, maps: list[Tensor]) -> list[Tensor]:
        return maps[-MAP_COUNT:]

    def cell_vectors(self, maps: list[Tensor]) -> Tensor:
        """Return the joined maps, as batch × height × width × channels."""
        first, *others = self.used_maps(maps)
        size = first.shape[2:]
        resized = [other if other.shape[2:] == size else upsample(other, size) for other in others]
        return torch.cat([part.permute(0, 2, 3, 1) for part in (first, *resized)], 3)

    def hidden_features(self, vectors: Tensor) -> Tensor:
        """Return the classifier's input for cell vectors. Channels are the last axis of both."""
        return F.relu(self.hidden(vectors), inplace=True)

    def features(self, maps: list[Tensor]) -> Tensor:
        return self.hidden_features(self.cell_vectors(maps)).permute(0, 3, 1, 2)


DECODER = MLPDecoder
