"""Runs a source's painter over frames, to make backgrounds or to score the source."""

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

# Frames are always painted in full batches, so that a larger set starts with a smaller one.
BATCH_SIZE = 8


@dataclass(frozen=True)
class PaintedFrame:
    row: int
    before: Pixels
    holes: Holes
    after: Pixels


def paint_rows(
    paint: Paint,
    read: Callable[[Rows], tuple[Pixels, Holes]],
    rows: Rows,
    rng: np.random.Generator,
) -> Iterator[PaintedFrame]:
    """Paint the images and holes that `read` returns for `rows`, and yield the usable results."""
    for start in range(0, len(rows), BATCH_SIZE):
        batch = rows[start : start + BATCH_SIZE]
        images, holes = read(batch)
        results = paint(images, holes, rng)
        for row, image, mask, result in zip(batch, images, holes, results, strict=True):
            has_tissue = not mask.all()
            if result is not None and has_tissue:
                yield PaintedFrame(int(row), image, mask, result)


def make_backgrounds(
    paint: Paint,
    base_frames: BaseFrames,
    count: int,
    rng: np.random.Generator,
    report: ReportProgress = ignore_progress,
    *,
    example_count: int,
) -> tuple[Pixels, list[PaintedFrame]]:
    """Make up to `count` backgrounds, at most one from each frame.

    Returns them as backgrounds × height × width × RGB, and the first `example_count` with their
    frames and holes. The other frames are not held in memory.
    """
    rows = base_frames.rows(rng)
    total = min(count, len(rows))
    backgrounds = np.empty((total, *base_frames.frames.size, 3), np.uint8)
    examples = []
    done = 0
    for painted in islice(paint_rows(paint, base_frames.read, rows, rng), count):
        backgrounds[done] = painted.after
        if done < example_count:
            examples.append(painted)
        done += 1
        report("inpaint", done, total)
    if not done:
        raise UserError(
            "No training frame of the base step shows enough tissue for a background. "
            "Lower inpaint.margin, or choose another inpaint.source."
        )
    report("inpaint", total, total)  # skipped frames can leave the progress short of the total
    return backgrounds[:done], examples


def before_and_after(painted: list[PaintedFrame]) -> Image.Image:
    """Draw a contact sheet with three rows: the frames, their holes, and the painted results."""
    return sheet(
        [
            [frame.before for frame in painted],
            [overlay(frame.before, frame.holes.astype(np.uint8)) for frame in painted],
            [frame.after for frame in painted],
        ]
    )
