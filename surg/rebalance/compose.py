"""Rendering composites. A blended set is stored as placements, a thousandth the size of pixels."""

from dataclasses import dataclass, fields
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from surg.digests import tensor_digest
from surg.rebalance.memory import Cutouts
from surg.training.weights import Weights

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

    def tensors(self) -> Weights:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __len__(self) -> int:
        return len(self.background)

    def digest(self) -> str:
        return tensor_digest(self.tensors().values())

    def chunks(self) -> list[Self]:
        parts = zip(*(tensor.split(CHUNK) for tensor in self.tensors().values()), strict=True)
        return [type(self)(*part) for part in parts]

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        columns = zip(*(part.tensors().values() for part in parts), strict=True)
        return cls(*(torch.cat(column) for column in columns))


@dataclass(frozen=True)
class Composites:
    images: Tensor  # samples × height × width × RGB, uint8
    pastes: (
        Tensor  # samples × height × width, uint8: 0 for background, or which paste shows, from 1
    )
    class_ids: Tensor  # samples × pastes

    def labels(self) -> Tensor:
        """In the dataset's class ids."""
        table = F.pad(self.class_ids, (1, 0))
        return table.gather(1, self.pastes.flatten(1).long()).view_as(self.pastes).to(torch.uint8)


class Composer:
    def __init__(self, cutouts: Cutouts, backgrounds: Tensor, device: torch.device) -> None:
        self.cutouts, self.backgrounds, self.device = cutouts, backgrounds, device

    def render(self, placements: Placements) -> Composites:
        """Later pastes overwrite the pixels and labels of earlier ones."""
        layer = self.backgrounds[placements.background]
        images = self._warp(layer, placements.background_warp, "reflection")
        pastes = torch.zeros_like(images[:, 0], dtype=torch.uint8)
        for paste in range(placements.cutout.shape[1]):
            layer = self.cutouts.pixels[placements.cutout[:, paste]]
            warped = self._warp(layer, placements.cutout_warp[:, paste], "zeros")
            alpha = warped[:, 3:] / 255
            covered = alpha > 0.5
            # Dividing undoes the darkening where a rim was mixed with the empty canvas.
            images = torch.where(covered, warped[:, :3] / alpha, images)
            pastes.masked_fill_(covered[:, 0], paste + 1)
        pixels = images.round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1).contiguous()
        return Composites(pixels, pastes, self.cutouts.class_ids[placements.cutout].to(self.device))

    def _warp(self, layers: Tensor, warps: Tensor, padding: str) -> Tensor:
        planes = layers.to(self.device).permute(0, 3, 1, 2).contiguous().float()
        grid = F.affine_grid(warps.to(self.device), list(planes.shape), align_corners=False)
        return F.grid_sample(planes, grid, padding_mode=padding, align_corners=False)
