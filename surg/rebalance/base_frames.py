"""The base step's frames and instrument masks, from which backgrounds are made."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from surg.continual.protocol import Step
from surg.data.store.frames import Frames, Pixels, Rows
from surg.rebalance.memory import shuffle_across_videos

Holes = NDArray[np.bool_]  # … × height × width: the pixels to inpaint

MAX_STROKES = 3
STROKE_WIDTH_RANGE = (0.1, 0.35)  # of the frame's height, like an instrument with its margin


@dataclass(frozen=True)
class BaseFrames:
    """The base step's training frames, with masks of the instruments to remove.

    Only the base step's labels are used, so instruments of later steps are not masked.
    """

    frames: Frames
    step: Step
    margin: float  # around each instrument, as a share of the frame's height

    @cached_property
    def training_rows(self) -> Rows:
        return self.step.training_rows(self.frames)

    def rows(self, rng: np.random.Generator) -> Rows:
        """Return the training rows in a random order, spread over the videos."""
        return shuffle_across_videos(self.frames, self.training_rows, rng)

    def holes(self, rows: Rows) -> Holes:
        """Return masks that cover the frames' instruments and ignored pixels, plus the margin."""
        labels = self.step.training_labels(self.frames.masks(rows))
        return dilate(labels > 0, self.margin)

    def read(self, rows: Rows) -> tuple[Pixels, Holes]:
        """Return the frames' images and holes."""
        return self.frames.images(rows), self.holes(rows)


def dilate(masks: Holes, margin: float) -> Holes:
    """Grow each mask (frames × height × width) by `margin`, a share of its height."""
    from scipy.ndimage import maximum_filter

    kernel_size = 2 * round(margin * masks.shape[1]) + 1
    return np.asarray(maximum_filter(masks, (1, kernel_size, kernel_size)))


def random_tissue_holes(instruments: Holes, rng: np.random.Generator) -> Holes:
    """Return a mask of random strokes, shaped like instrument shafts, over one frame's tissue."""
    height, width = instruments.shape
    canvas = Image.new("1", (width, height))
    draw = ImageDraw.Draw(canvas)
    for _ in range(rng.integers(1, MAX_STROKES + 1)):
        tip = rng.uniform(0.15, 0.85, 2) * (width, height)
        angle = rng.uniform(0, 2 * np.pi)
        length = rng.uniform(0.2, 1) * width
        thickness = rng.uniform(*STROKE_WIDTH_RANGE) * height
        end = tip + length * np.array([np.cos(angle), np.sin(angle)])
        draw.line([*tip, *end], fill=1, width=round(thickness))
        draw.circle(tip.tolist(), thickness / 2, fill=1)
    strokes = np.asarray(canvas.convert("L")) > 0
    return strokes & ~instruments
