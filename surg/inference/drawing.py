"""Draws label maps over their frames, with a legend."""

from collections.abc import Mapping
from importlib.metadata import distribution

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from surg.data.store.frames import Pixels

MIN_FONT_SIZE = 9
FRAME_WIDTH_PER_FONT_SIZE = 55
LEGEND_BACKGROUND = (24, 24, 24)


class OverlayRenderer:
    """Tints the instruments in a frame, and adds a legend below it."""

    def __init__(self, names: Mapping[int, str], palette: Pixels) -> None:
        self._names = names
        self._palette = palette
        self._half_colours = (palette // 2).reshape(256, 1, 3)  # as an OpenCV colour map
        self._legend = np.zeros((0, 0, 3), np.uint8)  # reused while the width stays the same

    def draw(self, image: Pixels, labels: Pixels) -> Pixels:
        """Return the overlay of `labels` (H × W) on `image` (H × W × 3), above the legend."""
        height, width = labels.shape
        if self._legend.shape[1] != width:
            self._legend = self._draw_legend(width)
        canvas = np.concatenate([image, self._legend])
        # Blending only the instruments' bounding box saves time.
        left, top, box_width, box_height = cv2.boundingRect(labels)
        if box_width:
            box = np.s_[top : top + box_height, left : left + box_width]
            half_colours = cv2.applyColorMap(labels[box], self._half_colours)
            half_image = image[box] >> 1
            cv2.add(half_image, half_colours, dst=canvas[:height][box], mask=labels[box])
        return canvas

    def _draw_legend(self, width: int) -> Pixels:
        """Return a strip with a colour swatch and a name for each class, wrapped to `width`."""
        font_size = max(MIN_FONT_SIZE, width // FRAME_WIDTH_PER_FONT_SIZE)
        font = _load_font(font_size)
        gap = font_size // 2
        line_height = font_size * 3 // 2

        items = []
        left = top = gap
        for class_id, name in self._names.items():
            item_width = font_size + gap + round(font.getlength(name))
            if left > gap and left + item_width > width:
                left = gap
                top += line_height
            items.append((class_id, name, left, top))
            left += item_width + 2 * font_size

        legend = Image.new("RGB", (width, top + font_size + gap), LEGEND_BACKGROUND)
        draw = ImageDraw.Draw(legend)
        for class_id, name, left, top in items:
            colour = tuple(self._palette[class_id].tolist())
            draw.rectangle((left, top, left + font_size - 1, top + font_size - 1), colour)
            text_position = (left + font_size + gap, top + font_size // 2)
            draw.text(text_position, name, fill="white", font=font, anchor="lm")
        return np.asarray(legend)


def _load_font(size: int) -> ImageFont.FreeTypeFont:
    """Load Matplotlib's font, which has far more letters than Pillow's."""
    # Importing Matplotlib would take a second.
    path = distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf")
    return ImageFont.truetype(str(path), size)
