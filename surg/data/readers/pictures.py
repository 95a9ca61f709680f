"""Decoding image files, within limits."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from surg.data.findings import BadFile
from surg.data.readers.files import read_bytes

FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP")
LONGEST_SIDE = 8192
MOST_FILE_BYTES = 512 << 20

Size = tuple[int, int]  # width, height
Box = tuple[int, int, int, int]  # left, top, right, bottom

# Our own limit is lower, and has a message that names the file.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def describe(size: Size) -> str:
    return f"{size[0]}×{size[1]}"


def too_large(path: Path) -> BadFile:
    return BadFile(path, f"is over the limit of {LONGEST_SIDE} pixels a side. Scale it down.")


@contextmanager
def opened(path: Path, data: bytes) -> Iterator[Image.Image]:
    """A picture with only its header read. What goes wrong in decoding it names the file."""
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if max(image.size) > LONGEST_SIDE:
            raise too_large(path)
        yield image
    except Image.DecompressionBombError as error:
        raise too_large(path) from error
    except UnidentifiedImageError as error:
        what = "is not a PNG, JPEG, BMP, TIFF or WebP picture" if data else "is empty"
        raise BadFile(path, f"{what}. Copy or export it again.") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:  # Pillow raises all of these
        raise BadFile(path, f"is truncated or damaged ({error}). Copy it again.") from error


def is_turned(image: Image.Image) -> bool:
    """Whether an EXIF tag has viewers show it turned or mirrored."""
    return "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation, 1) in range(2, 9)


def encode(image: Image.Image, kind: str, **settings: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind, **settings)
    return buffer.getvalue()


def pixel_view(image: Image.Image) -> NDArray[np.uint8]:
    """Height × width × 1 or 4 bytes, as Pillow holds them: RGB has a fourth byte of padding.

    `np.asarray` would copy them while holding the GIL, which stalls the other decoding threads.
    """
    try:
        data = pa.array(image).buffers()[-1]
    except ValueError:  # Pillow keeps a very large image in pieces
        data = image.tobytes("raw", "RGBX" if image.mode == "RGB" else image.mode)
    return np.frombuffer(data, np.uint8).reshape(image.height, image.width, -1)


@dataclass(frozen=True)
class Picture:
    encoded: bytes
    pixels: NDArray[np.uint8]  # height × width × RGB and padding
    turned: bool  # by its EXIF tag

    @property
    def size(self) -> Size:
        return self.pixels.shape[1], self.pixels.shape[0]


def read_picture(path: Path, data: bytes | None = None, *, upright: bool = True) -> Picture:
    data = read_bytes(path, MOST_FILE_BYTES) if data is None else data
    with opened(path, data) as original:
        original.load()
        image = original
        if turned := upright and is_turned(original):
            image = ImageOps.exif_transpose(original)
        if image.mode in ("I", "F"):
            raise BadFile(path, "has 32-bit pixels. Save it with 8 or 16 bits a channel.")
        if image.mode.startswith("I;16"):  # which `convert` would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        rgb = image if image.mode == "RGB" else image.convert("RGB")
        if image is not original:
            data = encode(rgb, "PNG", compress_level=1)
        return Picture(data, pixel_view(rgb), turned)
