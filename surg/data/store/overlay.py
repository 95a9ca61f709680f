"""Defines the class colours, and draws overlays and grids of images."""

import colorsys
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from surg.data.store.dataset import IGNORE

HUE_STEP = 0.381966  # the golden angle, which keeps successive hues far apart
HUES_PER_TONE = 8  # the ninth hue comes close to the first
TONES = ((0.9, 1.0), (0.35, 1.0), (1.0, 0.5))  # saturation and value: vivid, pale, dark


def _palette() -> NDArray[np.uint8]:
    colours = [(0.0, 0.0, 0.0)]
    for number in range(IGNORE - 1):
        hue = (0.33 + HUE_STEP * number) % 1  # starts at green, away from the reds of tissue
        saturation, value = TONES[number // HUES_PER_TONE % len(TONES)]
        colours.append(colorsys.hsv_to_rgb(hue, saturation, value))
    colours.append((0.6, 0.6, 0.6))
    return (np.array(colours) * 255).round().astype(np.uint8)


PALETTE = _palette()  # (256, 3), by class id: background is black, ignored pixels grey


def overlay(image: NDArray[np.uint8], labels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Tint the labelled pixels of one RGB image, or of a batch."""
    tinted = image.copy()  # (..., H, W, 3)
    labelled = labels > 0  # (..., H, W)
    tinted[labelled] = image[labelled] // 2 + PALETTE[labels[labelled]] // 2
    return tinted


def sheet(rows: Sequence[Sequence[NDArray[np.uint8]] | NDArray[np.uint8]]) -> Image.Image:
    """Tile rows of RGB images into one image. All rows and images must be the same size."""
    return Image.fromarray(np.vstack([np.hstack(list(row)) for row in rows]))
