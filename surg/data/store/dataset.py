"""Reads one stored dataset: its manifest, its index of frames, and their pixels."""

import io
import json
import threading
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from surg.data.store.run_length import RunLengthMask
from surg.errors import UserError

FORMAT_VERSION = 1
IGNORE = 255  # the mask value that is left out of loss and score
SPLITS = ("train", "val", "test")
HELD_OUT_SPLITS = ("val", "test")
UNUSED = "unused"  # in place of a split, for frames that a published fold leaves out

MANIFEST, INDEX, PIXELS = "manifest.json", "index.arrow", "pixels.arrow"
# A record batch per frame. Images keep their original encoding, and are cropped when read.
PIXELS_SCHEMA = pa.schema([("image", pa.large_binary()), ("mask", pa.large_binary())])


class DamagedDataset(UserError):
    def __init__(self, folder: Path, cause: Exception) -> None:
        super().__init__(f"The dataset in {folder} is damaged ({cause}). Import it again.")


class Dataset:
    """A stored dataset. It never changes: importing other data under its name makes a new one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.id: str = folder.name
        try:
            manifest = json.loads((folder / MANIFEST).read_text("utf-8"))
            if manifest["format"] > FORMAT_VERSION:
                raise UserError(
                    f"The dataset in {folder} has format {manifest['format']}, and this surg reads "
                    f"up to format {FORMAT_VERSION}. Upgrade surg, or import the data again."
                )
            self.digest: str = manifest["digest"]  # of the content only, and of no name or path
            self.classes: list[str] = manifest["classes"]  # in id order, background first
            self.tasks: list[str] = manifest["tasks"]
            self.fold_count: int = manifest["folds"]
            # Source → the classes that its masks leave out, though its frames may show them.
            self.unlabelled: dict[str, list[str]] = manifest["unlabelled"]
            self.notes: list[str] = manifest["notes"]  # the import's warnings
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedDataset(folder, error) from error
        self.default_task: str | None = next(iter(self.tasks), None)
        self._read_lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.folder,)

    def _open_arrow(self, name: str) -> pa.ipc.RecordBatchFileReader:
        try:
            return pa.ipc.open_file(pa.OSFile(str(self.folder / name)))
        except (OSError, pa.ArrowInvalid) as error:
            raise DamagedDataset(self.folder, error) from error

    @cached_property
    def index(self) -> pa.Table:
        """Return a table with each frame's name, video, source, split, size and class areas."""
        return self._open_arrow(INDEX).read_all()

    @cached_property
    def _pixels(self) -> pa.ipc.RecordBatchFileReader:
        return self._open_arrow(PIXELS)

    def __len__(self) -> int:
        return int(self.index.num_rows)

    def is_complete(self) -> bool:
        """Return whether the files can be opened, and hold every frame of the index."""
        try:
            return bool(self._pixels.num_record_batches == len(self))
        except DamagedDataset:
            return False

    def splits(self, fold: int | None = None) -> list[str]:
        """Return each frame's split, or its split in the given fold."""
        if fold is None:
            return list(self.index["split"].to_pylist())
        if not self.fold_count:
            raise UserError(
                "data.fold is set, but this dataset has no folds. Import it again with --folds K."
            )
        if not 0 <= fold < self.fold_count:
            raise UserError(
                f"data.fold is {fold}, but this dataset's folds are 0 to {self.fold_count - 1}."
            )
        return list(self.index[f"fold{fold}"].to_pylist())

    def class_pixels(self) -> NDArray[np.int64]:
        """Return pixel counts as (frames, classes), at the resolution of the annotations."""
        counts = self.index["class_pixels"].combine_chunks().flatten().to_numpy()
        return np.array(counts, dtype=np.int64).reshape(len(self), len(self.classes))

    def _index_values(self, row: int, *columns: str) -> list[int]:
        return [self.index[column][row].as_py() for column in columns]

    def _read_bytes(self, row: int, column: str) -> bytes:
        with self._read_lock:
            batch = self._pixels.get_batch(self.index["slot"][row].as_py())
        return bytes(batch[column][0].as_py())

    def image(self, row: int) -> Image.Image:
        image = Image.open(io.BytesIO(self._read_bytes(row, "image"))).convert("RGB")
        left, top, width, height = self._index_values(row, "left", "top", "width", "height")
        if image.size == (width, height):
            return image
        return image.crop((left, top, left + width, top + height))

    def encoded(self, row: int) -> tuple[bytes, tuple[int, int]]:
        """Return the stored image file, and the left and top of the frame's crop within it."""
        left, top = self._index_values(row, "left", "top")
        return self._read_bytes(row, "image"), (left, top)

    def frame_size(self, row: int) -> tuple[int, int]:
        height, width = self._index_values(row, "height", "width")
        return height, width

    def mask(self, row: int) -> Image.Image:
        runs = RunLengthMask.from_bytes(self.frame_size(row), self._read_bytes(row, "mask"))
        return Image.fromarray(runs.to_array())
