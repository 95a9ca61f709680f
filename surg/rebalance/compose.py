"""Rendering composites. A blended set is stored as placements, a thousandth the size of pixels."""

from dataclasses import dataclass, fields
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from surg.digests import tensor_digest
from surg.models.weights import Weights
from surg.rebalance.memory import OPAQUE, Cutouts

# Composites are probed, encoded and cached in whole chunks, so that a sample's numbers are the
# same in a small set and in a large one.
CHUNK = 16


@dataclass(frozen=True)
class Placements:
    """A row per sample. Warps map output coordinates to a layer's own, as `affine_grid` takes."""

    background: Tensor  # samples
    background_warp: Tensor  # samples × 2 × 3
    cutout: Tensor  # samples × pastes
    cutout_warp: Tensor  # samples × pastes × 2 × 3
    cutout_gain: Tensor  # samples × pastes × RGB: multiplies the colours
    feather: Tensor  # samples: whether outlines are softened, which is the same for a whole set

    def tensors(self) -> Weights:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __len__(self) -> int:
        return len(self.background)

    def digest(self) -> str:
        return tensor_digest(self.tensors().values())

    def to(self, device: torch.device) -> Self:
        return type(self)(*(part.to(device, non_blocking=True) for part in self.tensors().values()))

    def chunks(self) -> list[Self]:
        parts = zip(*(tensor.split(CHUNK) for tensor in self.tensors().values()), strict=True)
        return [type(self)(*part) for part in parts]

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        columns = zip(*(part.tensors().values() for part in parts), strict=True)
        return cls(*(torch.cat(column) for column in columns))


@dataclass(frozen=True)
class Backgrounds:
    """The bottom layer: instrument-free pictures or, for replay, stored frames."""

    pixels: Tensor  # pictures × height × width × RGB, uint8
    labels: Tensor | None = None  # in the dataset's class ids; None if all is background
    weights: Tensor | None = None  # how likely each is to be drawn; None if equally


@dataclass(frozen=True)
class Composites:
    images: Tensor  # samples × height × width × RGB, uint8
    labels: Tensor  # samples × height × width, in the dataset's class ids
    pastes: Tensor  # like `labels`: which paste shows, from 1, or 0 for none
    class_ids: Tensor  # samples × pastes


class Composer:
    def __init__(self, cutouts: Cutouts, backgrounds: Backgrounds, device: torch.device) -> None:
        self.cutouts, self.backgrounds, self.device = cutouts, backgrounds, device
        self._cutouts, self._class_ids = cutouts.pixels.to(device), cutouts.class_ids.to(device)
        self._pictures = backgrounds.pixels.to(device)
        self._labels = None if backgrounds.labels is None else backgrounds.labels.to(device)

    def render(self, placements: Placements) -> Composites:
        """Later pastes overwrite the pixels and labels of earlier ones."""
        feather, placements = bool(placements.feather.any()), placements.to(self.device)
        images, labels = self._background(placements)
        class_ids, pastes = self._class_ids[placements.cutout], torch.zeros_like(labels)
        for paste in range(class_ids.shape[1]):
            layer = self._cutouts[placements.cutout[:, paste]]
            warped = self._warp(layer, placements.cutout_warp[:, paste], "zeros")
            covered = warped[:, 3] > OPAQUE / 2
            if feather:
                interior = warped[:, 3:] > OPAQUE - 1
                warped = torch.where(interior, warped, F.avg_pool2d(warped, 3, 1, 1))
            colours = warped[:, :3] * placements.cutout_gain[:, paste, :, None, None]
            alpha = warped[:, 3:] / OPAQUE  # mixing with the empty canvas has scaled a rim by this
            if feather:
                images = colours + (1 - alpha) * images
            else:
                images = torch.where(covered[:, None], colours / alpha, images)
            pastes.masked_fill_(covered, paste + 1)
            labels = torch.where(covered, class_ids[:, paste, None, None].byte(), labels)
        pixels = images.round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1).contiguous()
        return Composites(pixels, labels, pastes, class_ids)

    def _background(self, placements: Placements) -> tuple[Tensor, Tensor]:
        chosen, warps = placements.background, placements.background_warp
        images = self._warp(self._pictures[chosen], warps, "reflection")
        if self._labels is None:
            return images, torch.zeros_like(images[:, 0], dtype=torch.uint8)
        labels = self._labels[chosen][..., None]
        return images, self._warp(labels, warps, "reflection", "nearest")[:, 0].byte()

    def _warp(self, layers: Tensor, warps: Tensor, padding: str, mode: str = "bilinear") -> Tensor:
        planes = layers.permute(0, 3, 1, 2).contiguous().float()
        grid = F.affine_grid(warps, list(planes.shape), align_corners=False)
        return F.grid_sample(planes, grid, mode, padding, align_corners=False)
