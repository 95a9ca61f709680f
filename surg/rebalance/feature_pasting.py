"""Blends a frozen encoder's features: a cut-out's stored cells are pasted onto a background's.

This needs no pass of the encoder for each composite, and the cells are those of real frames.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from surg.rebalance.compose import Placements, warp_images
from surg.rebalance.memory import CutoutCells


def paste_cells(
    backgrounds: Tensor, cutouts: CutoutCells, placements: Placements, pastes: Tensor
) -> Tensor:
    """Return one feature map of the composites, with the same shape as `backgrounds`.

    Args:
        backgrounds: The map of each sample's background; samples × channels × height × width.
        cutouts: The cut-outs' cells of that map.
        placements: What to paste where.
        pastes: The visible paste at each pixel, as in `Composites`.
    """
    channels_last = backgrounds.permute(0, 2, 3, 1)
    warped = warp_images(channels_last, placements.background_warp, "reflection", "nearest")
    cells = warped.permute(0, 2, 3, 1).contiguous()  # samples × height × width × channels
    # Each stored cell's row in `vectors`, counted from 1. Warping these moves the cells.
    numbers = cutouts.is_stored.flatten().cumsum(0).view_as(cutouts.is_stored) * cutouts.is_stored
    is_taken = torch.zeros(cells.shape[:3], dtype=torch.bool)
    for paste in range(placements.cutout.shape[1]):
        chosen = numbers[placements.cutout[:, paste]][..., None]
        moved = warp_images(chosen, placements.cutout_warp[:, paste], "zeros", "nearest")[:, 0]
        is_visible = F.adaptive_max_pool2d((pastes == paste + 1).float(), cells.shape[1:3]) > 0
        # The cells around a cut-out must not hide an earlier one.
        is_pasted = (moved > 0) & (is_visible | ~is_taken)
        cells[is_pasted] = cutouts.vectors[moved[is_pasted].long() - 1].float()
        is_taken |= is_visible
    return cells.permute(0, 3, 1, 2)
