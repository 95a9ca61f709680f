"""Remove the instruments with Telea's inpainting, which needs no training."""

import numpy as np

from surg.data.store.frames import Pixels
from surg.rebalance.backgrounds.source import UntrainedSource
from surg.rebalance.base_frames import Holes

TELEA_RADIUS = 3


class Classical(UntrainedSource):
    def paint(self, image: Pixels, holes: Holes, rng: np.random.Generator) -> Pixels:
        import cv2

        return np.asarray(
            cv2.inpaint(image, holes.astype(np.uint8), TELEA_RADIUS, cv2.INPAINT_TELEA)
        )


SOURCE = Classical
