"""Inference with several saved models, whose class probabilities are averaged.

Promoted ensembles carry a copy of this file, so it has only relative imports of surg.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cpu_ops import use_channels_last
from .network import FINE_STRIDE, upsample
from .segmenter import SemanticSegmenter, read_decoder, read_encoder

MIN_PROBABILITY = 1e-8  # keeps the logarithm finite


class EnsembleOutput(NamedTuple):
    coarse_logits: Tensor


def average_logits(member_logits: Sequence[Tensor], frame_size: tuple[int, int]) -> Tensor:
    """Return the logarithm of the members' mean probabilities, at a quarter of the frames' size."""
    size = (frame_size[0] // FINE_STRIDE, frame_size[1] // FINE_STRIDE)
    probabilities = [upsample(logits, size).softmax(1) for logits in member_logits]
    return torch.stack(probabilities).mean(0).clamp(min=MIN_PROBABILITY).log()


class Ensemble(nn.Module):
    """Runs each encoder once, and each member's decoder on its encoder's maps."""

    def __init__(self, folder: Path, metadata: Mapping[str, Any]) -> None:
        super().__init__()
        encoders, members = metadata["encoders"], metadata["members"]
        self.encoders = nn.ModuleList(
            read_encoder(each["spec"], folder / each["file"]) for each in encoders
        )
        self.decoders = nn.ModuleList(
            read_decoder(each["spec"], folder / each["file"]) for each in members
        )
        self._sizes = [tuple(each["size"]) for each in encoders]
        self._encoder_indices = [each["encoder"] for each in members]
        use_channels_last(self)

    def member_logits(self, images: Tensor) -> list[Tensor]:
        """Return each member's coarse logits, for frames of batch × height × width × RGB."""
        maps = [
            encoder(_resized(images, size))
            for encoder, size in zip(self.encoders, self._sizes, strict=True)
        ]
        return [
            decoder(maps[index], self._sizes[index]).coarse_logits
            for decoder, index in zip(self.decoders, self._encoder_indices, strict=True)
        ]

    def forward(self, images: Tensor) -> EnsembleOutput:
        size = (images.shape[1], images.shape[2])
        return EnsembleOutput(average_logits(self.member_logits(images), size))


def _resized(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Shrink frames as Pillow's bilinear filter does."""
    if tuple(images.shape[1:3]) == size:
        return images
    pixels = images.permute(0, 3, 1, 2).float()
    return F.interpolate(pixels, size, mode="bilinear", antialias=True).permute(0, 2, 3, 1)


class EnsembleSegmenter(SemanticSegmenter):
    def read_model(self, folder: Path, metadata: Mapping[str, Any]) -> nn.Module:
        return Ensemble(folder, metadata)


SEGMENTER = EnsembleSegmenter
