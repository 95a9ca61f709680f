"""The base step's frames, as raw material for backgrounds."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from surg.continual.protocol import Step
from surg.data.store.frames import Frames, Pixels, Rows
from surg.rebalance.memory import across_videos

Holes = NDArray[np.bool_]

MOST_STROKES = 3
STROKE_WIDTHS = (0.1, 0.35)  # of the frame's height, like an instrument with its margin


@dataclass(frozen=True)
class BaseFrames:
    """Only the base step's labels are known here, so instruments of later steps go unnoticed."""

    frames: Frames
    step: Step
    margin: float  # around each instrument, as a share of the frame's height

    @cached_property
    def training_rows(self) -> Rows:
        return self.step.training_rows(self.frames)

    def rows(self, rng: np.random.Generator) -> Rows:
        return across_videos(self.frames, self.training_rows, rng)

    def holes(self, rows: Rows) -> Holes:
        """What covers the frames' instruments and ignored pixels."""
        return dilate(self.step.training_labels(self.frames.masks(rows)) > 0, self.margin)

    def read(self, rows: Rows) -> tuple[Pixels, Holes]:
        return self.frames.images(rows), self.holes(rows)


def dilate(masks: Holes, margin: float) -> Holes:
    """Grow each of a batch of masks by a share of its height."""
    from scipy.ndimage import maximum_filter

    side = 2 * round(margin * masks.shape[1]) + 1
    return np.asarray(maximum_filter(masks, (1, side, side)))


def tissue_holes(instruments: Holes, rng: np.random.Generator) -> Holes:
    """Strokes that reach into one frame as shafts do, less whatever lies on an instrument."""
    height, width = instruments.shape
    canvas = Image.new("1", (width, height))
    draw = ImageDraw.Draw(canvas)
    for _ in range(rng.integers(1, MOST_STROKES + 1)):
        tip, angle = rng.uniform(0.15, 0.85, 2) * (width, height), rng.uniform(0, 2 * np.pi)
        end = tip + rng.uniform(0.2, 1) * width * np.array([np.cos(angle), np.sin(angle)])
        thickness = rng.uniform(*STROKE_WIDTHS) * height
        draw.line([*tip, *end], fill=1, width=round(thickness))
        draw.circle(tip.tolist(), thickness / 2, fill=1)
    return (np.asarray(canvas.convert("L")) > 0) & ~instruments
