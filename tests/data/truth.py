"""Drawing frames and masks, and recording what each should import as."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

HEIGHT, WIDTH = 32, 48
LEFT, RIGHT, EDGE = np.s_[4:20, 4:16], np.s_[10:28, 24:44], np.s_[0:2, :]
IGNORED = "(ignored)"


@dataclass
class Truth:
    image: Path
    masks: list[Path]
    video: str
    regions: list[tuple[tuple[slice, slice], str]]  # later ones on top
    tested: bool | None  # None where the split is drawn
    shade: int
    shape: tuple[int, int]


@dataclass
class Download:
    root: Path
    frames: list[Truth] = field(default_factory=list)
    tolerates_strays: bool = False

    @property
    def shade(self):
        """The next frame's red, by which tests know it again."""
        return 20 + 16 * len(self.frames)

    def expect(self, image, masks, video, regions, tested=None, shape=(HEIGHT, WIDTH)):
        self.frames.append(Truth(image, masks, video, regions, tested, self.shade, shape))

    def add(self, image, mask, video, classes, tested=None, fill=0):
        """`classes` holds the value and name of the class on the left, then on the right."""
        places = list(zip((LEFT, RIGHT, EDGE), classes, strict=False))
        self.expect(
            save(self.root / image, picture(self.shade)),
            [save(self.root / mask, painted([(at, value) for at, (value, _) in places], fill))],
            video,
            [(at, name) for at, (_, name) in places],
            tested,
        )


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, compress_level=1, quality=95)
    return path


def picture(shade, shape=(HEIGHT, WIDTH)):
    pixels = np.full((*shape, 3), 90, np.uint8)
    pixels[..., 0] = shade
    pixels[:, shape[1] // 2 :, 1] = 200
    return pixels


def painted(regions, fill=0, shape=(HEIGHT, WIDTH)):
    mask = np.full((*shape, *np.shape(fill)), fill, np.uint8)
    for where, value in regions:
        mask[where] = value
    return mask
