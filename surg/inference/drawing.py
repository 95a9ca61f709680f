"""Overlays with a legend."""

from collections.abc import Mapping
from importlib.metadata import distribution

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from surg.data.store.frames import Pixels

SMALLEST_FONT = 9
FONTS_PER_WIDTH = 55


class OverlayRenderer:
    """Tints the instruments, and names their colours in a strip below the frame."""

    def __init__(self, names: Mapping[int, str], palette: Pixels) -> None:
        self._names, self._palette = names, palette
        self._half_tints = (palette // 2).reshape(256, 1, 3)
        self._strip = np.zeros((0, 0, 3), np.uint8)

    def draw(self, image: Pixels, labels: Pixels) -> Pixels:
        height, width = labels.shape
        if self._strip.shape[1] != width:
            self._strip = self._legend(width)
        canvas = np.concatenate([image, self._strip])
        left, top, across, down = cv2.boundingRect(labels)
        if across:
            box = np.s_[top : top + down, left : left + across]
            tints = cv2.applyColorMap(labels[box], self._half_tints)
            cv2.add(image[box] >> 1, tints, canvas[:height][box], labels[box])
        return canvas

    def _legend(self, width: int) -> Pixels:
        size = max(SMALLEST_FONT, width // FONTS_PER_WIDTH)
        font, gap, line = _font(size), size // 2, size * 3 // 2
        places, left, top = [], gap, gap
        for class_id, name in self._names.items():
            length = size + gap + round(font.getlength(name))
            if left > gap and left + length > width:
                left, top = gap, top + line
            places.append((class_id, name, left, top))
            left += length + 2 * size
        strip = Image.new("RGB", (width, top + size + gap), (24, 24, 24))
        pen = ImageDraw.Draw(strip)
        for class_id, name, left, top in places:
            colour = tuple(self._palette[class_id].tolist())
            pen.rectangle((left, top, left + size - 1, top + size - 1), colour)
            pen.text((left + size + gap, top + size // 2), name, "white", font, "lm")
        return np.asarray(strip)


def _font(size: int) -> ImageFont.FreeTypeFont:
    """Matplotlib's, which has far more letters than Pillow's. Importing it would take a second."""
    path = distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf")
    return ImageFont.truetype(str(path), size)
