"""A segmentation model, and the interface between its encoder and its decoder.

Frames are uint8 (batch × height × width × RGB). Maps are batch × channels × height × width.
Promoted models carry this file, so it has only relative imports of surg.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cpu_ops import argmax_channels, to_channels_first, use_channels_last

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
FINE_STRIDE = 4  # of the first map that a decoder gets, and so of its logits
FROZEN_MAP_COUNT = 2  # earlier maps would take several times the disk space


@dataclass
class Output:
    """The maps of one forward pass."""

    stages: list[Tensor]  # the encoder's maps, finest first
    context: Tensor  # the decoder's coarse map; in DeepLab, the ASPP's output
    features: Tensor  # the classifier's input
    coarse_logits: Tensor  # the classifier's output, in float32
    size: tuple[int, int]  # the height and width of `logits`, usually the input's

    @cached_property
    def logits(self) -> Tensor:
        """Return the logits at full size. They are upsampled on first use."""
        return upsample_logits(self.coarse_logits, self.size)


def upsample(maps: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(maps, tuple(size), mode="bilinear", align_corners=False)


def upsample_logits(coarse_logits: Tensor, size: tuple[int, int]) -> Tensor:
    return upsample(to_channels_first(coarse_logits), size)


def upsampled_argmax(coarse_logits: Tensor, size: tuple[int, int]) -> Tensor:
    """Upsample the logits, and return each pixel's highest channel (batch × height × width)."""
    logits = upsample_logits(coarse_logits, size)
    return argmax_channels(logits).to(torch.uint8)


def with_fine_map(images: Tensor, maps: list[Tensor]) -> list[Tensor]:
    """Return the maps, after the shrunken frames if none is fine enough to place edges."""
    height, width = images.shape[1:3]
    stride = width / maps[0].shape[3]
    if stride < 1.5 * FINE_STRIDE:
        return maps
    pixels = images.permute(0, 3, 1, 2).float()
    shrunken = upsample(pixels, (height // FINE_STRIDE, width // FINE_STRIDE))
    return [shrunken / 64 - 2, *maps]  # about zero mean and unit variance


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """All that it takes to build an encoder. It is stored with the weights."""

    family: str  # a module of `encoders`, or the id of a user's class
    name: str = ""  # of the network within its family
    size: tuple[int, int] = (0, 0)  # of the frames
    frozen: bool = False
    options: dict[str, Any] | None = None  # the family's own

    @classmethod
    def from_json(cls, stored: Any) -> "EncoderSpec":
        if isinstance(stored, str):  # release 0.1.0 stored a timm network's name
            options = {"output_stride": 16, "out_indices": [1, 2, 3, 4]}
            return cls(family="timm", name=stored, options=options)
        return cls(**stored | {"size": tuple(stored["size"])})


class Encoder(nn.Module):
    """Turns frames into feature maps. A subclass builds its layers, and defines `extract`."""

    mean: Tensor
    std: Tensor

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        self.spec = spec
        self.set_normalisation(IMAGENET_MEAN, IMAGENET_STD)

    def set_normalisation(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """Set the mean and the standard deviation of each colour, on a scale of 0 to 1."""
        self.register_buffer("mean", 255 * torch.tensor(mean))
        self.register_buffer("std", 255 * torch.tensor(std))

    def extract(self, pixels: Tensor) -> list[Tensor]:
        """Return feature maps, finest first, for normalised pixels (batch × 3 × height × width)."""
        raise NotImplementedError(f"{type(self).__name__} must define `extract`")

    def encode(self, images: Tensor) -> list[Tensor]:
        """Return the network's own maps. For a frozen encoder, these are what is stored."""
        normalised = (images - self.mean) / self.std
        maps = list(self.extract(normalised.permute(0, 3, 1, 2)))
        if not self.spec.frozen:
            return maps
        # Whatever the network, the values then fit float16 and suit one learning rate.
        return [_normalise_cells(feature_map) for feature_map in maps[-FROZEN_MAP_COUNT:]]

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the maps that a decoder reads, finest first."""
        return with_fine_map(images, self.encode(images))


def _normalise_cells(feature_map: Tensor) -> Tensor:
    """Give each cell's vector zero mean and unit variance."""
    cells = feature_map.permute(0, 2, 3, 1).float()  # batch × height × width × channels
    normalised = F.layer_norm(cells, cells.shape[3:]).permute(0, 3, 1, 2)
    return normalised.half().float()  # as stored, so that a promoted model repeats its scores


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    """All that it takes to build a decoder. It is stored with the weights."""

    name: str
    in_channels: Sequence[int]  # of each of the encoder's maps
    strides: Sequence[int]  # likewise
    channels: int  # the decoder's width
    class_count: int  # output channels, including background
    aspp_rates: Sequence[int] = ()
    dropout: float = 0.0

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "DecoderSpec":
        if "name" in stored:
            return cls(**stored)
        return cls(  # release 0.1.0 stored the arguments of DeepLab's head
            name="deeplab",
            in_channels=[stored["fine"], stored["coarse"]],
            strides=[4, 16],
            channels=stored["channels"],
            class_count=stored["class_count"],
            aspp_rates=stored["rates"],
        )


class Decoder(nn.Module):
    """Turns feature maps into logits.

    A subclass builds its layers, calls `add_classifier`, and defines `features`. Methods grow the
    classifier and rebalancing trains the decoder, whatever else it holds.
    """

    classifier: nn.Conv2d

    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.spec = spec

    def add_classifier(self, feature_channels: int) -> None:
        """Add the last layer, for features with this many channels."""
        self.classifier = nn.Conv2d(feature_channels, self.spec.class_count, 1)

    def features(self, maps: list[Tensor]) -> Tensor:
        """Return the classifier's input, at any stride."""
        raise NotImplementedError(f"{type(self).__name__} must define `features`")

    def features_with_context(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the classifier's input, and a coarser map that methods can distil."""
        features = self.features(maps)
        return features, features

    def used_maps(self, maps: list[Tensor]) -> list[Tensor]:
        """Return the maps that this decoder needs. `features` must accept these in place of all."""
        return maps

    def forward(self, maps: list[Tensor], size: tuple[int, int]) -> Output:
        inputs = maps
        if self.training and self.spec.dropout:
            inputs = [_drop_channels(feature_map, self.spec.dropout) for feature_map in maps]
        features, context = self.features_with_context(inputs)
        coarse_logits = self.classifier(features).float()
        return Output(maps, context, features, coarse_logits, size)

    def spec_json(self) -> dict[str, Any]:
        """Return the spec that rebuilds this decoder, with any classes that were added to it."""
        return asdict(self.spec) | {"class_count": self.classifier.out_channels}


def _drop_channels(feature_map: Tensor, rate: float) -> Tensor:
    is_frame = feature_map.shape[1] == 3
    return feature_map if is_frame else F.dropout2d(feature_map, rate)


class SegmentationModel(nn.Module):
    """An encoder, called `backbone`, and a decoder, called `head`."""

    def __init__(self, backbone: Encoder, head: Decoder) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        use_channels_last(self)

    @property
    def device(self) -> torch.device:
        return next(self.head.parameters()).device

    def forward(self, images: Tensor) -> Output:
        size = (images.shape[1], images.shape[2])
        output: Output = self.head(self.backbone(images), size)
        return output
