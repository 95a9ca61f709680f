"""Random zooms, turns and shifts of training frames."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

SHIFT_PER_STRENGTH = 0.6  # of the half-frame


def draw_warps(
    count: int, size: tuple[int, int], strength: float, rng: np.random.Generator
) -> Tensor:
    """Count × 2 × 3 matrices from output to input coordinates, which both span -1 to 1."""
    zoom = (1 + strength) ** rng.uniform(-0.5, 1, count)
    angle = rng.uniform(-strength, strength, count)
    cos, sin, aspect = np.cos(angle) / zoom, np.sin(angle) / zoom, size[1] / size[0]
    x, y = rng.uniform(-strength, strength, (2, count)) * SHIFT_PER_STRENGTH
    warps = np.stack([cos, -sin / aspect, x, sin * aspect, cos, y], 1)
    return torch.from_numpy(warps).float().view(count, 2, 3)


def warp_frames(images: Tensor, labels: Tensor, warps: Tensor) -> tuple[Tensor, Tensor]:
    """What comes in from beyond the frame is black background, like an endoscope's border."""
    with torch.autocast(images.device.type, enabled=False):
        planes = images.permute(0, 3, 1, 2).float()
        grid = F.affine_grid(warps, list(planes.shape), align_corners=False)
        planes = F.grid_sample(planes, grid, align_corners=False)
        labels = F.grid_sample(labels[:, None].float(), grid, "nearest", align_corners=False)
    return planes.permute(0, 2, 3, 1).round().byte().contiguous(), labels[:, 0].long()
