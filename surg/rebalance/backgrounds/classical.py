"""The `classical` source: removes instruments with Telea's inpainting, which needs no training."""

import numpy as np

from surg.data.store.frames import Pixels
from surg.rebalance.backgrounds.source import UntrainedSource
from surg.rebalance.base_frames import Holes

TELEA_RADIUS = 3  # in pixels


class Classical(UntrainedSource):
    def paint(self, image: Pixels, holes: Holes, rng: np.random.Generator) -> Pixels:
        import cv2

        mask = holes.astype(np.uint8)
        return np.asarray(cv2.inpaint(image, mask, TELEA_RADIUS, cv2.INPAINT_TELEA))


SOURCE = Classical
