"""Draws test frames and masks, and records what importing each should give."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

HEIGHT, WIDTH = 32, 48
LEFT, RIGHT, EDGE = np.s_[4:20, 4:16], np.s_[10:28, 24:44], np.s_[0:2, :]
IGNORED = "(ignored)"


@dataclass
class ExpectedFrame:
    image: Path
    masks: list[Path]
    video: str
    regions: list[tuple[tuple[slice, slice], str]]  # later ones on top
    in_test: bool | None  # None where the split is drawn
    shade: int
    shape: tuple[int, int]


@dataclass
class Download:
    root: Path
    frames: list[ExpectedFrame] = field(default_factory=list)
    allows_undeclared: bool = False

    @property
    def shade(self):
        """Return the next frame's red value, by which tests recognise it after the import."""
        return 20 + 16 * len(self.frames)

    def expect(self, image, masks, video, regions, in_test=None, shape=(HEIGHT, WIDTH)):
        self.frames.append(ExpectedFrame(image, masks, video, regions, in_test, self.shade, shape))

    def add(self, image, mask, video, classes, in_test=None, fill=0):
        """Write a frame and its mask. `classes` has a (value, name) for LEFT, RIGHT and EDGE."""
        regions = list(zip((LEFT, RIGHT, EDGE), classes, strict=False))
        self.expect(
            save(self.root / image, draw_image(self.shade)),
            [save(self.root / mask, draw_mask([(at, value) for at, (value, _) in regions], fill))],
            video,
            [(at, name) for at, (_, name) in regions],
            in_test,
        )


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, compress_level=1, quality=95)
    return path


def draw_image(shade, shape=(HEIGHT, WIDTH)):
    pixels = np.full((*shape, 3), 90, np.uint8)
    pixels[..., 0] = shade
    pixels[:, shape[1] // 2 :, 1] = 200
    return pixels


def draw_mask(regions, fill=0, shape=(HEIGHT, WIDTH)):
    mask = np.full((*shape, *np.shape(fill)), fill, np.uint8)
    for where, value in regions:
        mask[where] = value
    return mask
