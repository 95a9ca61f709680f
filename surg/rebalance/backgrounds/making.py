"""Running a painter over frames."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
from PIL import Image

from surg.data.store.frames import Pixels, Rows
from surg.data.store.overlay import overlay, sheet
from surg.errors import UserError
from surg.progress import ReportProgress, ignore_progress
from surg.rebalance.backgrounds.source import Paint
from surg.rebalance.base_frames import BaseFrames, Holes

# Frames are painted in whole batches, so that a larger set starts with a smaller one.
PAINTING_BATCH = 8


@dataclass(frozen=True)
class Painted:
    row: int
    before: Pixels
    holes: Holes
    after: Pixels


def paint_rows(
    paint: Paint,
    read: Callable[[Rows], tuple[Pixels, Holes]],
    rows: Rows,
    rng: np.random.Generator,
) -> Iterator[Painted]:
    for start in range(0, len(rows), PAINTING_BATCH):
        batch = rows[start : start + PAINTING_BATCH]
        images, holes = read(batch)
        results = paint(images, holes, rng)
        for row, image, hole, result in zip(batch, images, holes, results, strict=True):
            if result is not None and not hole.all():  # a hole alone shows no tissue to go by
                yield Painted(int(row), image, hole, result)


def make_backgrounds(
    paint: Paint,
    scenes: BaseFrames,
    count: int,
    rng: np.random.Generator,
    report: ReportProgress = ignore_progress,
) -> Iterator[Painted]:
    """Up to `count` backgrounds, at most one from each frame."""
    rows, made = scenes.rows(rng), 0
    total = min(count, len(rows))
    for made, painted in enumerate(islice(paint_rows(paint, scenes.read, rows, rng), count), 1):
        report("inpaint", made, total)
        yield painted
    if not made:
        raise UserError(
            "No training frame of the base step shows enough tissue for a background. "
            "Lower inpaint.margin, or choose another inpaint.source."
        )
    report("inpaint", total, total)


def before_and_after(painted: list[Painted]) -> Image.Image:
    """Rows: the frames, their holes, and what the painter made of them."""
    return sheet(
        [
            [one.before for one in painted],
            [overlay(one.before, one.holes.astype(np.uint8)) for one in painted],
            [one.after for one in painted],
        ]
    )
