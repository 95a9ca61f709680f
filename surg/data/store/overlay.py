"""Class colours, overlays and contact sheets."""

import colorsys
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from surg.data.store.dataset import IGNORE

GOLDEN_TURN = 0.381966  # successive hues stay far apart, however many classes there are
TONES = ((0.9, 1.0), (0.35, 1.0), (1.0, 0.5))  # saturation and value: vivid, pale, dark


def _palette() -> NDArray[np.uint8]:
    # Hues start at green, away from the reds of tissue.
    # The ninth hue comes close to the first, so each round of eight has its own tone.
    hues = [(0.33 + GOLDEN_TURN * number) % 1 for number in range(IGNORE - 1)]
    tints = [colorsys.hsv_to_rgb(hue, *TONES[n // 8 % len(TONES)]) for n, hue in enumerate(hues)]
    colours = [(0.0, 0.0, 0.0), *tints, (0.6,) * 3]
    return (np.array(colours) * 255).round().astype(np.uint8)


PALETTE = _palette()  # 256 × RGB, by class id: background is black, ignored pixels grey


def overlay(image: NDArray[np.uint8], labels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Tint the labelled pixels of one RGB image, or of a batch."""
    tinted, labelled = image.copy(), labels > 0
    tinted[labelled] = image[labelled] // 2 + PALETTE[labels[labelled]] // 2
    return tinted


def sheet(rows: Sequence[Sequence[NDArray[np.uint8]] | NDArray[np.uint8]]) -> Image.Image:
    """Lay out equally long rows of equally sized RGB images."""
    return Image.fromarray(np.vstack([np.hstack(list(row)) for row in rows]))
