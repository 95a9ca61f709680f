"""Renders composites: cut-outs pasted onto backgrounds.

A blended set is stored as placements, which take a thousandth of the space of its pixels.
"""

from dataclasses import dataclass, fields
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from surg.digests import tensor_digest
from surg.models.weights import Weights
from surg.rebalance.memory import OPAQUE, Cutouts

# Composites are probed, encoded and cached in full chunks of this many samples, so that a sample's
# results are the same in a small set and in a large one.
CHUNK_SIZE = 16


@dataclass(frozen=True)
class Placements:
    """What to paste where, with a row per sample.

    A warp maps output coordinates to those of its background or cut-out, as `affine_grid` expects.
    """

    background: Tensor  # samples: indices of backgrounds
    background_warp: Tensor  # samples × 2 × 3
    cutout: Tensor  # samples × pastes: indices of cut-outs
    cutout_warp: Tensor  # samples × pastes × 2 × 3
    cutout_gain: Tensor  # samples × pastes × RGB: multiplies the colours
    feather: Tensor  # samples: whether outlines are softened; the same for all samples of a set

    def tensors(self) -> Weights:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __len__(self) -> int:
        return len(self.background)

    def digest(self) -> str:
        return tensor_digest(self.tensors().values())

    def to(self, device: torch.device) -> Self:
        moved = [tensor.to(device, non_blocking=True) for tensor in self.tensors().values()]
        return type(self)(*moved)

    def chunks(self) -> list[Self]:
        splits = [tensor.split(CHUNK_SIZE) for tensor in self.tensors().values()]
        return [type(self)(*tensors) for tensors in zip(*splits, strict=True)]

    @classmethod
    def concatenate(cls, chunks: list[Self]) -> Self:
        by_chunk = [chunk.tensors().values() for chunk in chunks]
        by_field = zip(*by_chunk, strict=True)
        return cls(*(torch.cat(tensors) for tensors in by_field))


@dataclass(frozen=True)
class Backgrounds:
    """The images to paste onto: instrument-free ones or, for replay, stored frames."""

    pixels: Tensor  # images × height × width × RGB, uint8
    labels: Tensor | None = None  # in the dataset's class ids; None if every pixel is background
    weights: Tensor | None = None  # sampling probabilities; None for uniform sampling


@dataclass(frozen=True)
class Composites:
    """A batch of rendered samples."""

    images: Tensor  # samples × height × width × RGB, uint8
    labels: Tensor  # samples × height × width, in the dataset's class ids
    pastes: Tensor  # samples × height × width: the visible paste, counted from 1, or 0 for none
    class_ids: Tensor  # samples × pastes


class Composer:
    """Holds the cut-outs and backgrounds, and renders placements on a device."""

    def __init__(self, cutouts: Cutouts, backgrounds: Backgrounds, device: torch.device) -> None:
        self.cutouts = cutouts
        self.backgrounds = backgrounds
        self.device = device
        self._cutout_class_ids = cutouts.class_ids.to(device)
        self._background_pixels = backgrounds.pixels.to(device)
        labels = backgrounds.labels
        self._background_labels = None if labels is None else labels.to(device)

    def render(self, placements: Placements) -> Composites:
        """Draw the samples. Later pastes overwrite the pixels and labels of earlier ones."""
        feather = bool(placements.feather.any())
        indices_by_paste = placements.cutout.T.tolist()
        placements = placements.to(self.device)
        images, labels = self._render_backgrounds(placements)
        class_ids = self._cutout_class_ids[placements.cutout]
        pastes = torch.zeros_like(labels)
        for paste, indices in enumerate(indices_by_paste):
            cutouts = self.cutouts.unpack(indices).to(self.device)
            warps = placements.cutout_warp[:, paste]
            warped = warp_images(cutouts, warps, "zeros")  # samples × RGBA × height × width
            covered = warped[:, 3] > OPAQUE / 2
            if feather:
                interior = warped[:, 3:] > OPAQUE - 1
                blurred = F.avg_pool2d(warped, kernel_size=3, stride=1, padding=1)
                warped = torch.where(interior, warped, blurred)
            # Interpolating with the empty canvas has premultiplied the colours by alpha.
            colours = warped[:, :3] * placements.cutout_gain[:, paste, :, None, None]
            alpha = warped[:, 3:] / OPAQUE
            if feather:
                images = colours + (1 - alpha) * images
            else:
                images = torch.where(covered[:, None], colours / alpha, images)
            pastes.masked_fill_(covered, paste + 1)
            labels = torch.where(covered, class_ids[:, paste, None, None].byte(), labels)
        pixels = images.round().clamp(0, 255).to(torch.uint8)
        return Composites(pixels.permute(0, 2, 3, 1).contiguous(), labels, pastes, class_ids)

    def _render_backgrounds(self, placements: Placements) -> tuple[Tensor, Tensor]:
        """Return the warped images (samples × RGB × height × width, float) and their labels."""
        indices = placements.background
        warps = placements.background_warp
        images = warp_images(self._background_pixels[indices], warps, "reflection")
        if self._background_labels is None:
            return images, torch.zeros_like(images[:, 0], dtype=torch.uint8)
        labels = self._background_labels[indices][..., None]
        warped_labels = warp_images(labels, warps, "reflection", "nearest")
        return images, warped_labels[:, 0].byte()


def warp_images(images: Tensor, warps: Tensor, padding: str, mode: str = "bilinear") -> Tensor:
    """Apply affine warps to channels-last images, and return them as channels-first floats."""
    channels_first = images.permute(0, 3, 1, 2).contiguous().float()
    grid = F.affine_grid(warps, list(channels_first.shape), align_corners=False)
    return F.grid_sample(channels_first, grid, mode, padding, align_corners=False)
