"""Random flips, warps and colour changes of a batch, with different values for each frame.

Images are uint8 (batch × height × width × 3), and labels are batch × height × width.
Feature maps are batch × channels × height × width.
"""

# torchvision v2 draws one transform per batch. Called per frame, it took 1.3 to 3.3 times as long.

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

SHIFT_PER_STRENGTH = 0.6  # the largest shift at strength 1, as a fraction of half the frame


def flip_frames(images: Tensor, labels: Tensor, flipped: Tensor) -> tuple[Tensor, Tensor]:
    """Flip left to right the frames for which `flipped` is true."""
    flipped = flipped[:, None, None]
    images = torch.where(flipped[..., None], images.flip(2), images)
    labels = torch.where(flipped, labels.flip(2), labels)
    return images, labels


def sample_warps(
    count: int, size: tuple[int, int], strength: float, rng: np.random.Generator
) -> Tensor:
    """Return random affine matrices (count × 2 × 3) for frames of this height and width.

    As `F.affine_grid` expects, they map output to input coordinates, which both span -1 to 1.
    """
    height, width = size
    aspect = width / height
    zoom = (1 + strength) ** rng.uniform(-0.5, 1, count)
    angle = rng.uniform(-strength, strength, count)
    shift_x, shift_y = rng.uniform(-strength, strength, (2, count)) * SHIFT_PER_STRENGTH
    cos = np.cos(angle) / zoom
    sin = np.sin(angle) / zoom
    matrices = np.stack([cos, -sin / aspect, shift_x, sin * aspect, cos, shift_y], 1)
    return torch.from_numpy(matrices).float().view(count, 2, 3)


def warp_frames(images: Tensor, labels: Tensor, warps: Tensor) -> tuple[Tensor, Tensor]:
    """Apply one affine matrix to each frame and its labels.

    Pixels from outside the frame become black background, like an endoscope's border.
    """
    with torch.autocast(images.device.type, enabled=False):
        images = images.permute(0, 3, 1, 2).float()  # batch × 3 × height × width
        labels = labels[:, None].float()  # batch × 1 × height × width
        grid = F.affine_grid(warps, list(images.shape), align_corners=False)
        images = F.grid_sample(images, grid, align_corners=False)
        labels = F.grid_sample(labels, grid, "nearest", align_corners=False)
    images = images.permute(0, 2, 3, 1).round().byte().contiguous()
    return images, labels[:, 0].long()


def flip_map(feature_map: Tensor, flipped: Tensor) -> Tensor:
    """Flip stored features as `flip_frames` flips their frames."""
    return torch.where(flipped[:, None, None, None], feature_map.flip(3), feature_map)


def warp_map(feature_map: Tensor, warps: Tensor) -> Tensor:
    """Warp stored features as `warp_frames` warps their frames."""
    with torch.autocast(feature_map.device.type, enabled=False):
        grid = F.affine_grid(warps, list(feature_map.shape), align_corners=False)
        return F.grid_sample(feature_map.float(), grid, align_corners=False)


def sample_colour_changes(count: int, strength: float, rng: np.random.Generator) -> Tensor:
    """Return random matrices (count × 3 × 3) that change brightness, saturation and tint."""
    brightness, saturation = (1 + strength) ** rng.uniform(-1, 1, (2, count, 1, 1))
    tint = (1 + strength / 3) ** rng.uniform(-1, 1, (count, 1, 3))
    saturate = saturation * np.eye(3) + (1 - saturation) / 3
    return torch.from_numpy(brightness * tint * saturate).float()


def change_colours(images: Tensor, changes: Tensor) -> Tensor:
    """Multiply each frame's RGB values by its matrix."""
    with torch.autocast(images.device.type, enabled=False):
        changed = images.flatten(1, 2).float() @ changes  # batch × pixels × RGB
    return changed.round().clamp(0, 255).byte().view(images.shape)
