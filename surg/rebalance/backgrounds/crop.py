"""Take the largest instrument-free patch of each frame, and enlarge it to a whole frame."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from surg.data.store.frames import Pixels, resize_image
from surg.rebalance.backgrounds.source import UntrainedSource
from surg.rebalance.base_frames import Holes

PATCH_SCALES = (0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2)


def free_windows(holes: Holes) -> tuple[int, int, NDArray[np.intp]] | None:
    """Height, width and corners of the largest windows, shaped like the frame, without a hole."""
    sums = np.pad(holes.cumsum(0).cumsum(1), ((1, 0), (1, 0)))
    for scale in PATCH_SCALES:
        high, wide = (round(side * scale) for side in holes.shape)
        covered = sums[high:, wide:] - sums[:-high, wide:] - sums[high:, :-wide]
        covered += sums[:-high, :-wide]
        if len(corners := np.argwhere(covered == 0)):
            return high, wide, corners
    return None


def free_patch(
    image: Pixels, holes: Holes, size: tuple[int, int], rng: np.random.Generator
) -> Pixels | None:
    """A random one of the free windows, resized."""
    if (windows := free_windows(holes)) is None:
        return None
    high, wide, corners = windows
    top, left = rng.choice(corners)
    return resize_image(Image.fromarray(image[top : top + high, left : left + wide]), size)


class Crop(UntrainedSource):
    def paint(self, image: Pixels, holes: Holes, rng: np.random.Generator) -> Pixels | None:
        return free_patch(image, holes, (image.shape[0], image.shape[1]), rng)


SOURCE = Crop
