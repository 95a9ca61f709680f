"""Tests storing a frozen encoder's cells with the cut-outs, and pasting them."""

import torch
import torch.nn.functional as F

from surg.rebalance.compose import Backgrounds, Composer, Placements
from surg.rebalance.feature_pasting import paste_cells
from surg.rebalance.memory import OPAQUE, CutoutCells, Cutouts

STRIDE = 4
GRID = (6, 8)
SAME = torch.eye(2, 3)
FLIPPED = SAME * torch.tensor([[-1], [1]])


def bar(class_id, column):
    """Return a cut-out that fills one column of cells, and the map of its frame."""
    pixels = torch.zeros(1, GRID[0] * STRIDE, GRID[1] * STRIDE, 4, dtype=torch.uint8)
    pixels[:, :, column * STRIDE : (column + 1) * STRIDE] = OPAQUE
    feature_map = (10 * class_id + torch.arange(GRID[1])).expand(1, 2, *GRID).half()
    cells = CutoutCells.cut_out(feature_map, pixels[0, ..., 3] > 0)
    return Cutouts.pack(pixels, torch.tensor([class_id]), torch.ones(1, 3), [cells])


def pasted_row(cutouts, chosen, warps, background_warp=SAME):
    """Return a row of one composite's map, on a background whose cells count down from 0."""
    placements = Placements(
        background=torch.tensor([0]),
        background_warp=background_warp[None],
        cutout=torch.tensor([chosen]),
        cutout_warp=torch.stack(warps)[None],
        cutout_gain=torch.ones(1, len(chosen), 3),
        feather=torch.tensor([False]),
    )
    black = Backgrounds(torch.zeros_like(cutouts.unpack([0])[..., :3]))
    composites = Composer(cutouts, black, torch.device("cpu")).render(placements)
    background = -torch.arange(GRID[1]).float().expand(1, 2, *GRID)
    pasted = paste_cells(background, cutouts.cells[0], placements, composites.pastes)
    labels = F.max_pool2d(composites.labels.float(), STRIDE)
    is_instrument = labels > 0
    assert torch.equal(pasted[:, 0][is_instrument] // 10, labels[is_instrument])
    return pasted[0, 0, 3].tolist()


def test_a_cutout_brings_its_cells_and_their_neighbours():
    assert pasted_row(bar(1, 2), [0], [SAME]) == [0, 11, 12, 13, -4, -5, -6, -7]


def test_cells_move_with_their_cutout_and_with_their_background():
    assert pasted_row(bar(1, 2), [0], [FLIPPED]) == [0, -1, -2, -3, 13, 12, 11, -7]
    assert pasted_row(bar(1, 2), [0], [SAME], FLIPPED) == [-7, 11, 12, 13, -3, -2, -1, 0]


def test_a_later_cutout_hides_an_earlier_one_only_where_its_pixels_do():
    cutouts = Cutouts.concatenate([bar(1, 2), bar(2, 3), bar(3, 2)])
    assert pasted_row(cutouts, [0, 1], [SAME, SAME]) == [0, 11, 12, 23, 24, -5, -6, -7]
    assert pasted_row(cutouts, [0, 2], [SAME, SAME]) == [0, 31, 32, 33, -4, -5, -6, -7]


def test_cells_are_stored_with_the_cutouts():
    cutouts = Cutouts.concatenate([bar(1, 0), bar(2, 5)])
    (cells,) = Cutouts.from_tensors(cutouts.tensors()).cells
    assert torch.equal(cells.is_stored, cutouts.cells[0].is_stored)
    assert cells.vectors[:, 0].tolist() == [10, 11] * GRID[0] + [24, 25, 26] * GRID[0]
