"""Reads mask files, in any encoding, as indices into their source's classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from surg.data.checks.findings import BadFile
from surg.data.checks.mask_values import Colour, Legend, MaskValue, check_mask_values
from surg.data.readers.files import read_bytes
from surg.data.readers.pictures import MAX_IMAGE_BYTES, format_size, has_exif_rotation, open_image
from surg.data.store.frames import pixel_view
from surg.data.store.run_length import RunLengthMask, align

MAX_DISTINCT_VALUES = 4096  # a file with more is a photograph


class Mask(Protocol):
    """A frame's annotation, which is not read until the frame is decoded."""

    @property
    def path(self) -> Path:
        """Return the file that error messages name."""

    def read(self) -> RunLengthMask:
        """Return each pixel's index into the source's classes, or `IGNORE`."""


@dataclass(frozen=True, slots=True)
class MaskFile:
    """A mask that is one image file."""

    path: Path
    legend: Legend

    def read(self) -> RunLengthMask:
        runs, values, value_of_run = read_values(self.path, self.legend)
        class_of_value = np.array(check_mask_values(self.path, values, self.legend), np.uint8)
        return runs.with_values(class_of_value[value_of_run])


@dataclass(frozen=True, slots=True)
class LayeredMask:
    """A mask with a file per instrument. Where instruments overlap, the later layer is on top."""

    layers: Sequence[MaskFile]

    @property
    def path(self) -> Path:
        return self.layers[0].path

    def read(self) -> RunLengthMask:
        masks, errors = [], []
        for layer in self.layers:
            try:
                mask = layer.read()
            except BadFile as error:
                errors.append(error)
                continue
            masks.append(mask)
            if mask.size != masks[0].size:
                size, expected = format_size(mask.size), format_size(masks[0].size)
                problem = f"is {size}, but this frame's other masks are {expected}."
                errors.append(BadFile(layer.path, problem))
        if errors:
            raise ExceptionGroup("bad layers", errors)
        return merge_layers(masks)


def merge_layers(layers: Sequence[RunLengthMask]) -> RunLengthMask:
    """Paint each layer's foreground over the layers before it."""
    aligned, lengths = align(layers)
    values = aligned[0]
    for above in aligned[1:]:
        values = np.where(above > 0, above, values)
    return RunLengthMask(layers[0].shape, values, lengths).with_values(values)


def read_values(
    path: Path, legend: Legend
) -> tuple[RunLengthMask, Sequence[MaskValue], NDArray[np.intp]]:
    """Return a mask file's runs, its distinct values, and each run's index into those values.

    The legend only decides how to read palette and 1-bit images, which are ambiguous.
    """
    data = read_bytes(path, MAX_IMAGE_BYTES)
    with open_image(path, data) as image:
        if image.format in ("JPEG", "MPO"):
            raise BadFile(path, "is a JPEG, which blurs class ids. Export the masks as PNG.")
        if _is_16_bit_colour(image):
            image = _decode_16_bit_colour(data)
        image.load()
        if has_exif_rotation(image):
            image = ImageOps.exif_transpose(image)
        is_colour = image.mode in ("RGB", "RGBA")
        pixels = _pack_colours(image) if is_colour else _first_channel(path, image)  # (H, W)
        runs = RunLengthMask.of(pixels)
    distinct = np.unique(runs.values)
    if len(distinct) > MAX_DISTINCT_VALUES:
        raise BadFile(path, f"has {len(distinct):,} distinct values, so it is not a mask.")
    values = distinct.tolist()
    if is_colour:
        values = [_unpack_colour(value) for value in values]
    elif image.mode in ("P", "PA"):
        values = _palette_values(image, values, legend)
    elif image.mode == "1" and legend.is_class(255):
        values = [255 * value for value in values]
    return runs, values, np.searchsorted(distinct, runs.values)


def _is_16_bit_colour(image: Image.Image) -> bool:
    return image.mode in ("RGB", "RGBA") and ";16" in str(getattr(image, "tile", ""))


def _decode_16_bit_colour(data: bytes) -> Image.Image:
    """Decode with OpenCV. Pillow keeps only the high byte, which would turn every id into 0."""
    import cv2

    bgr = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if bgr is None:
        raise ValueError("its 16-bit channels cannot be decoded")
    rgb = np.atleast_3d(bgr.astype(np.uint16))[..., 2::-1]  # (H, W, 3)
    is_grey = (rgb == rgb[..., :1]).all()
    if is_grey:
        return Image.fromarray(rgb[..., 0].copy())
    if rgb.max() > 255:
        rgb = rgb >> 8
    return Image.fromarray(rgb.astype(np.uint8))


def _pack_colours(image: Image.Image) -> NDArray[Any]:
    """Return each pixel's colour as one integer, so that one comparison finds the runs."""
    return pixel_view(image).view("<u4")[..., 0]


def _unpack_colour(packed: int) -> Colour:
    return packed & 255, packed >> 8 & 255, packed >> 16 & 255


def _first_channel(path: Path, image: Image.Image) -> NDArray[Any]:
    if image.mode in ("CMYK", "YCbCr", "LAB"):
        raise BadFile(path, f"has {image.mode} colours. Export the masks as grey or RGB PNG.")
    if image.mode in ("L", "P"):
        return pixel_view(image)[..., 0]
    if image.mode in ("LA", "PA"):
        return np.asarray(image.getchannel(0))
    pixels = np.asarray(image)
    return pixels.astype(np.uint8) if image.mode == "1" else pixels


def _palette_values(image: Image.Image, indices: list[int], legend: Legend) -> Sequence[MaskValue]:
    """Return the mask values that palette indices stand for: themselves, or their colours.

    Usually the indices are class ids, and the palette is only for display. A PNG optimiser
    instead moves the declared values into the palette, and renumbers the indices.
    """
    palette = np.array(image.getpalette() or [], np.int64).reshape(-1, 3)  # (entries, RGB)
    if max(indices) >= len(palette):
        return indices
    colours = [(red, green, blue) for red, green, blue in palette[indices].tolist()]
    # A palette is padded with black, so indices past its colours all look like background.
    colours_are_distinct = len(set(colours)) == len(colours)

    if any(isinstance(value, tuple) for value in legend.indices):  # colours are declared
        all_declared = all(legend.index_of(colour) is not None for colour in colours)
        declares_ids = 1 in legend.indices
        return colours if (all_declared and colours_are_distinct) or not declares_ids else indices

    palette_is_grey = (palette == palette[:, :1]).all()
    if not (palette_is_grey and colours_are_distinct):
        return indices
    greys = set(palette[:, 0].tolist())
    if greys == {0, 255} and not legend.is_class(255) and not legend.is_class(2):
        return indices  # a single class, drawn in white
    if legend.fallback is not None or greys <= set(legend.indices):
        return colours
    return indices if all(index in legend.indices for index in indices) else colours
