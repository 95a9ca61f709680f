"""The `crop` source: enlarges each frame's largest instrument-free patch to the frame's size."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from surg.data.store.frames import Pixels, resize_image
from surg.rebalance.backgrounds.source import UntrainedSource
from surg.rebalance.base_frames import Holes

PATCH_SCALES = (0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2)  # of the frame's height and width


def find_free_patches(holes: Holes) -> tuple[int, int, NDArray[np.intp]] | None:
    """Find the largest patches that have the frame's aspect ratio and touch no hole.

    Returns their height, width and top-left corners (patches × 2), or None if there are none.
    """
    integral = np.pad(holes.cumsum(0).cumsum(1), ((1, 0), (1, 0)))  # a summed-area table
    for scale in PATCH_SCALES:
        height, width = (round(side * scale) for side in holes.shape)
        hole_pixels = (
            integral[height:, width:]
            - integral[:-height, width:]
            - integral[height:, :-width]
            + integral[:-height, :-width]
        )
        corners = np.argwhere(hole_pixels == 0)
        if len(corners):
            return height, width, corners
    return None


def random_free_patch(
    image: Pixels, holes: Holes, size: tuple[int, int], rng: np.random.Generator
) -> Pixels | None:
    """Return one of the largest patches without a hole, resized to `size`, or None."""
    patches = find_free_patches(holes)
    if patches is None:
        return None
    height, width, corners = patches
    top, left = rng.choice(corners)
    patch = image[top : top + height, left : left + width]
    return resize_image(Image.fromarray(patch), size)


class Crop(UntrainedSource):
    def paint(self, image: Pixels, holes: Holes, rng: np.random.Generator) -> Pixels | None:
        return random_free_patch(image, holes, (image.shape[0], image.shape[1]), rng)


SOURCE = Crop
