"""Decodes image files, with limits on their size and errors that name the file."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from surg.data.checks.findings import BadFile
from surg.data.readers.files import read_bytes
from surg.data.store.frames import pixel_view

FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP")
MAX_SIDE = 8192
MAX_IMAGE_BYTES = 512 << 20
BLANK_RANGE = 8  # grey levels; compression leaves a little noise in a black frame

Size = tuple[int, int]  # width, height
Box = tuple[int, int, int, int]  # left, top, right, bottom

# Our own limit is lower, and has a message that names the file.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def format_size(size: Size) -> str:
    return f"{size[0]}×{size[1]}"


def too_large_error(path: Path) -> BadFile:
    return BadFile(path, f"is over the limit of {MAX_SIDE} pixels a side. Scale it down.")


@contextmanager
def open_image(path: Path, data: bytes) -> Iterator[Image.Image]:
    """Open an image from `data`, reading only its header.

    Raises:
        BadFile: The image is too large, or decoding it within the block fails.
    """
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if max(image.size) > MAX_SIDE:
            raise too_large_error(path)
        yield image
    except Image.DecompressionBombError as error:
        raise too_large_error(path) from error
    except UnidentifiedImageError as error:
        problem = "is not a PNG, JPEG, BMP, TIFF or WebP picture" if data else "is empty"
        raise BadFile(path, f"{problem}. Copy or export it again.") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:  # Pillow raises all of these
        raise BadFile(path, f"is truncated or damaged ({error}). Copy it again.") from error


def has_exif_rotation(image: Image.Image) -> bool:
    """Return whether an EXIF tag tells viewers to rotate or flip the image."""
    if "exif" not in image.info:
        return False
    return image.getexif().get(ExifTags.Base.Orientation, 1) in range(2, 9)


def encode(image: Image.Image, file_format: str, **settings: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, file_format, **settings)
    return buffer.getvalue()


def is_blank(pixels: NDArray[np.uint8]) -> bool:
    """Return whether no colour channel varies by more than compression noise."""
    # A few pixels of the middle row decide it for nearly every frame.
    reds = pixels[len(pixels) // 2, ::16, 0].tolist()
    if max(reds) - min(reds) > BLANK_RANGE:
        return False
    return all(np.ptp(pixels[..., channel]) <= BLANK_RANGE for channel in range(3))


@dataclass(frozen=True)
class DecodedImage:
    encoded: bytes  # the file's own bytes, or a PNG if the pixels had to be changed
    pixels: NDArray[np.uint8]  # (H, W, 4): RGB and a byte of padding
    rotated: bool  # by its EXIF tag

    @property
    def size(self) -> Size:
        return self.pixels.shape[1], self.pixels.shape[0]


def read_image(path: Path, data: bytes | None = None, *, apply_exif: bool = True) -> DecodedImage:
    """Decode an image as 8-bit RGB. If `data` is given, `path` only names it in errors."""
    if data is None:
        data = read_bytes(path, MAX_IMAGE_BYTES)
    with open_image(path, data) as original:
        original.load()
        rotated = apply_exif and has_exif_rotation(original)
        image = ImageOps.exif_transpose(original) if rotated else original
        if image.mode in ("I", "F"):
            raise BadFile(path, "has 32-bit pixels. Save it with 8 or 16 bits a channel.")
        if image.mode.startswith("I;16"):  # `convert` would clip these to white
            high_bytes = (np.asarray(image) >> 8).astype(np.uint8)
            image = Image.fromarray(high_bytes)
        rgb = image if image.mode == "RGB" else image.convert("RGB")
        if image is not original:
            data = encode(rgb, "PNG", compress_level=1)
        return DecodedImage(data, pixel_view(rgb), rotated)
