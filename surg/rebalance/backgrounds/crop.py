"""Take the largest instrument-free patch of each frame, and enlarge it to a whole frame."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from surg.data.frames import Pixels, resize_image
from surg.errors import UserError
from surg.rebalance.scenes import Scenes

PATCH_SCALES = (0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2)


def make_backgrounds(scenes: Scenes, count: int, rng: np.random.Generator) -> Pixels:
    if not (patches := list(islice(_patches(scenes, rng), count))):
        raise UserError(
            "No training frame has an instrument-free patch to crop. Set inpaint.source=classical."
        )
    return np.stack(patches)


def _patches(scenes: Scenes, rng: np.random.Generator) -> Iterator[Pixels]:
    for row in scenes.rows(rng)[:, None]:
        (image,), (holes,) = scenes.read(row)
        if window := free_window(holes, rng):
            yield resize_image(Image.fromarray(image[window]), scenes.frames.size)


def free_window(holes: NDArray[np.bool_], rng: np.random.Generator) -> tuple[slice, slice] | None:
    """A random one of the largest windows, shaped like the frame, that touch no hole."""
    sums = np.pad(holes.cumsum(0).cumsum(1), ((1, 0), (1, 0)))
    for scale in PATCH_SCALES:
        high, wide = (round(side * scale) for side in holes.shape)
        covered = sums[high:, wide:] - sums[:-high, wide:] - sums[high:, :-wide]
        covered += sums[:-high, :-wide]
        if len(corners := np.argwhere(covered == 0)):
            top, left = rng.choice(corners)
            return slice(top, top + high), slice(left, left + wide)
    return None
