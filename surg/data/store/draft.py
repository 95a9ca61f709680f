"""Writes a dataset's files into a draft folder, which stays hidden until it is committed."""

import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from surg.data.store.dataset import FORMAT_VERSION, INDEX, MANIFEST, PIXELS, PIXELS_SCHEMA
from surg.data.store.run_length import RunLengthMask
from surg.digests import json_digest


@dataclass(frozen=True, kw_only=True, slots=True)
class FrameRecord:
    """The metadata of one stored frame."""

    name: str
    video: str
    source: str
    slot: int  # its batch in the pixels file, which fills in the order that threads finish
    box: tuple[int, int, int, int]  # left, top, width and height, within the encoded image
    image_digest: str
    mask_digest: str
    class_pixels: NDArray[np.int64]


class Draft:
    """A dataset being written: `add` each frame, and then `finish`."""

    def __init__(self, folder: Path, classes: Sequence[str]) -> None:
        self.folder = folder
        self._classes = list(classes)
        self._file = pa.OSFile(str(folder / PIXELS), "wb")
        self._writer = pa.ipc.new_file(self._file, PIXELS_SCHEMA)
        self._write_lock = threading.Lock()
        self._frame_count = 0

    def add(
        self,
        *,
        name: str,
        video: str,
        source: str,
        encoded: bytes,
        pixels: NDArray[np.uint8],
        mask: RunLengthMask,
        corner: tuple[int, int] = (0, 0),
    ) -> FrameRecord:
        """Store one frame. This is safe to call from several threads.

        Args:
            encoded: The image file, which is stored as it is.
            pixels: The decoded and cropped frame, which is only hashed.
            corner: The left and top of the crop within the image file.
        """
        mask_bytes = mask.to_bytes()
        cells = [_byte_column([cell], pa.large_binary()) for cell in (encoded, mask_bytes)]
        batch = pa.RecordBatch.from_arrays(cells, schema=PIXELS_SCHEMA)
        with self._write_lock:
            self._writer.write_batch(batch)
            slot = self._frame_count
            self._frame_count += 1
        return FrameRecord(
            name=name,
            video=video,
            source=source,
            slot=slot,
            box=(*corner, *mask.size),
            # SHA-256 of the pixels would take a third as long as decoding a JPEG does.
            image_digest=xxh3_128_hexdigest(np.ascontiguousarray(pixels).data),
            mask_digest=xxh3_128_hexdigest(mask_bytes),
            class_pixels=mask.pixels_per_class(len(self._classes)),
        )

    def close(self) -> None:
        self._file.close()

    def finish(
        self,
        records: Sequence[FrameRecord],
        splits: Sequence[str],
        *,
        folds: Sequence[Sequence[str]] = (),
        unlabelled: Mapping[str, list[str]] | None = None,
        tasks: Sequence[str] = (),
        notes: Sequence[str] = (),
    ) -> str:
        """Complete the files, and return the dataset's id."""
        self._writer.close()
        self.close()
        unlabelled = dict(unlabelled or {})
        names = {
            "name": [record.name for record in records],
            "video": [record.video for record in records],
            "source": [record.source for record in records],
        }
        fold_columns = {f"fold{number}": fold for number, fold in enumerate(folds)}
        self._write_index(records, {**names, "split": splits, **fold_columns})
        content = _content_for_digest(records, unlabelled)
        digest = json_digest([self._classes, content, splits, folds])
        manifest = {
            "format": FORMAT_VERSION,
            "digest": digest,
            "classes": self._classes,
            "tasks": list(tasks),
            "folds": len(folds),
            "unlabelled": unlabelled,
        }
        # Notes name paths, so they stay out of the id.
        text = json.dumps(manifest | {"notes": list(notes)}, indent=2)
        (self.folder / MANIFEST).write_text(text, "utf-8")
        return json_digest([manifest, names])[:32]

    def _write_index(
        self, records: Sequence[FrameRecord], text_columns: Mapping[str, Sequence[str]]
    ) -> None:
        columns = {}
        for key, texts in text_columns.items():
            columns[key] = _byte_column([text.encode() for text in texts], pa.large_string())
        numbers = np.array([(record.slot, *record.box) for record in records])  # (frames, 5)
        for key, column in zip(("slot", "left", "top", "width", "height"), numbers.T, strict=True):
            columns[key] = _number_column(column)
        counts = _number_column(np.concatenate([record.class_pixels for record in records]))
        columns["class_pixels"] = pa.FixedSizeListArray.from_arrays(counts, len(self._classes))
        index = pa.Table.from_arrays(list(columns.values()), list(columns))
        with pa.ipc.new_file(self.folder / INDEX, index.schema) as writer:
            writer.write_table(index)


def _byte_column(cells: Sequence[bytes], kind: pa.DataType) -> pa.Array:
    """Build a column from buffers. `pa.array` imports pandas, which is as slow as 300 frames."""
    offsets = np.array([0, *accumulate(map(len, cells))], np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(cells))]
    return pa.Array.from_buffers(kind, len(cells), buffers)


def _number_column(numbers: NDArray[np.int64]) -> pa.Array:
    data = pa.py_buffer(np.ascontiguousarray(numbers, np.int64))
    return pa.Array.from_buffers(pa.int64(), len(numbers), [None, data])


def _content_for_digest(
    records: Sequence[FrameRecord], unlabelled: Mapping[str, list[str]]
) -> list[object]:
    """Return all that a stage can see of the frames.

    Videos and sources are numbered, so that renaming them does not change the digest.
    """
    video_numbers: dict[tuple[str, str], int] = {}
    source_numbers: dict[str, int] = {}
    frames = []
    for record in records:
        video = video_numbers.setdefault((record.source, record.video), len(video_numbers))
        source = source_numbers.setdefault(record.source, len(source_numbers))
        size = record.box[2:]
        frames.append((record.image_digest, record.mask_digest, size, video, source))
    return [frames, [unlabelled.get(name, []) for name in source_numbers]]
