"""Reading masks: from the values or colours in a file to the classes of its source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from surg.data.findings import BadFile, examples
from surg.data.readers.files import read_bytes
from surg.data.readers.pictures import MOST_FILE_BYTES, describe, is_turned, opened, pixel_view
from surg.data.run_length import RunLengthMask, align
from surg.data.store.dataset import IGNORE

Colour = tuple[int, int, int]
Value = int | Colour

WIDENED = 257  # converting 8 bits to 16 multiplies by this
MOST_VALUES = 4096  # a mask with more is a photograph


@dataclass(frozen=True)
class Legend:
    """What a mask's values mean: a place in the source's classes, or `IGNORE`."""

    meanings: Mapping[Value, int]
    mend: str = "Check that the file is an unchanged copy of the download."
    strays: int | None = None  # the meaning of undeclared values, where they are no error
    seen_strays: set[Value] = field(default_factory=set, compare=False)

    def meaning(self, value: Value) -> int | None:
        if value in self.meanings:
            return self.meanings[value]
        if isinstance(value, tuple):
            return self.meanings.get(value[0]) if len(set(value)) == 1 else None
        if value and value % WIDENED == 0 and value // WIDENED in self.meanings:
            return self.meanings[value // WIDENED]
        return self.meanings.get((value, value, value))

    def is_class(self, value: Value) -> bool:
        return self.meaning(value) not in (None, IGNORE)


class Mask(Protocol):
    @property
    def path(self) -> Path:
        """The file that messages name."""

    def read(self) -> RunLengthMask:
        """Places in the source's classes, or `IGNORE`."""


@dataclass(frozen=True, slots=True)
class MaskFile:
    path: Path
    legend: Legend

    def read(self) -> RunLengthMask:
        runs, values, places = read_values(self.path, self.legend)
        meanings = [self.legend.meaning(value) for value in values]
        if strays := [v for v, meaning in zip(values, meanings, strict=True) if meaning is None]:
            if self.legend.strays is None:
                listed = examples(dict.fromkeys(map(plain, strays)), 8)
                raise BadFile(self.path, f"has undeclared values: {listed}. {self.legend.mend}")
            self.legend.seen_strays.update(map(plain, strays))
            meanings = [self.legend.strays if meaning is None else meaning for meaning in meanings]
        return runs.with_values(np.array(meanings, np.uint8)[places])


@dataclass(frozen=True, slots=True)
class Layers:
    """A file per instrument. Where instruments overlap, the later layer is on top."""

    layers: Sequence[MaskFile]

    @property
    def path(self) -> Path:
        return self.layers[0].path

    def read(self) -> RunLengthMask:
        read, errors = [], []
        for layer in self.layers:
            try:
                read.append(layer.read())
            except BadFile as error:
                errors.append(error)
                continue
            if read[-1].shape != read[0].shape:
                sizes = describe(read[-1].shape[::-1]), describe(read[0].shape[::-1])
                problem = "is {}, but this frame's other masks are {}.".format(*sizes)
                errors.append(BadFile(layer.path, problem))
        if errors:
            raise ExceptionGroup("bad layers", errors)
        return stack(read)


def stack(layers: Sequence[RunLengthMask]) -> RunLengthMask:
    aligned, lengths = align(layers)
    values = reduce(lambda below, above: np.where(above > 0, above, below), aligned)
    return RunLengthMask(layers[0].shape, values, lengths).with_values(values)


def read_values(
    path: Path, legend: Legend
) -> tuple[RunLengthMask, Sequence[Value], NDArray[np.intp]]:
    """A mask's runs, its distinct values, and each run's place among them."""
    data = read_bytes(path, MOST_FILE_BYTES)
    with opened(path, data) as image:
        if image.format in ("JPEG", "MPO"):
            raise BadFile(path, "is a JPEG, which blurs class ids. Export the masks as PNG.")
        image = _narrowed(data) if _has_wide_channels(image) else image
        image.load()
        if is_turned(image):
            image = ImageOps.exif_transpose(image)
        coloured = image.mode in ("RGB", "RGBA")
        runs = RunLengthMask.of(_packed_colours(image) if coloured else _first_channel(path, image))
    distinct = np.unique(runs.values)
    if len(distinct) > MOST_VALUES:
        raise BadFile(path, f"has {len(distinct):,} distinct values, so it is not a mask.")
    values = distinct.tolist()
    if coloured:
        values = [_unpack(value) for value in values]
    elif image.mode in ("P", "PA"):
        values = _palette_values(image, values, legend)
    elif image.mode == "1" and legend.is_class(255):
        values = [255 * value for value in values]
    return runs, values, np.searchsorted(distinct, runs.values)


def _has_wide_channels(image: Image.Image) -> bool:
    return image.mode in ("RGB", "RGBA") and ";16" in str(getattr(image, "tile", ""))


def _narrowed(data: bytes) -> Image.Image:
    """Pillow keeps the high byte of 16-bit colour, which would turn every id into 0."""
    import cv2

    wide = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if wide is None:
        raise ValueError("its 16-bit channels cannot be decoded")
    rgb = np.atleast_3d(wide.astype(np.uint16))[..., 2::-1]
    if (rgb == rgb[..., :1]).all():
        return Image.fromarray(rgb[..., 0].copy())
    return Image.fromarray((rgb >> 8 if rgb.max() > 255 else rgb).astype(np.uint8))


def _packed_colours(image: Image.Image) -> NDArray[Any]:
    """A number per pixel, so that one comparison finds the runs."""
    return pixel_view(image).view("<u4")[..., 0]


def _unpack(packed: int) -> Colour:
    return packed & 255, packed >> 8 & 255, packed >> 16 & 255


def plain(value: Value) -> Value:
    """A grey as its one number."""
    return value[0] if isinstance(value, tuple) and len(set(value)) == 1 else value


def _first_channel(path: Path, image: Image.Image) -> NDArray[Any]:
    if image.mode in ("CMYK", "YCbCr", "LAB"):
        raise BadFile(path, f"has {image.mode} colours. Export the masks as grey or RGB PNG.")
    if image.mode in ("L", "P"):
        return pixel_view(image)[..., 0]
    pixels = np.asarray(image.getchannel(0) if image.mode in ("LA", "PA") else image)
    return pixels.astype(np.uint8) if image.mode == "1" else pixels


def _palette_values(image: Image.Image, indices: list[int], legend: Legend) -> Sequence[Value]:
    """Indices are ids, unless the palette itself holds declared values, as optimisers leave it."""
    palette = np.array(image.getpalette() or [], np.int64).reshape(-1, 3)
    if max(indices) >= len(palette):
        return indices
    packed = palette @ [1, 1 << 8, 1 << 16]
    shown = [_unpack(value) for value in packed[indices].tolist()]
    if any(isinstance(value, tuple) for value in legend.meanings):
        declared = all(legend.meaning(value) is not None for value in shown)
        # A palette is padded with black, so indices past its colours all look like background.
        distinct = len(set(shown)) == len(shown)
        return shown if (declared and distinct) or 1 not in legend.meanings else indices
    greys = set(palette[:, 0].tolist())
    if (palette != palette[:, :1]).any() or len(set(shown)) < len(shown):
        return indices
    if greys == {0, 255} and not legend.is_class(255) and not legend.is_class(2):
        return indices  # a lone class, drawn in white
    if legend.strays is not None or greys <= set(legend.meanings):
        return shown
    return indices if all(index in legend.meanings for index in indices) else shown
