"""Remove the instruments with Telea's inpainting, which needs no training."""

import numpy as np

from surg.data.frames import Pixels
from surg.rebalance.scenes import Scenes

TELEA_RADIUS = 3


def make_backgrounds(scenes: Scenes, count: int, rng: np.random.Generator) -> Pixels:
    import cv2

    images, holes = scenes.read(scenes.rows(rng)[:count])
    return np.stack(
        [
            cv2.inpaint(image, hole.astype(np.uint8), TELEA_RADIUS, cv2.INPAINT_TELEA)
            for image, hole in zip(images, holes, strict=True)
        ]
    )
