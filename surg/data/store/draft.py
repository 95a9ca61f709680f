"""A dataset being written. Nothing can see it until the store publishes its folder."""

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

from surg.data.run_length import RunLengthMask
from surg.data.store.dataset import FORMAT_VERSION, INDEX, MANIFEST, PIXELS, PIXELS_SCHEMA
from surg.digests import json_digest


@dataclass(frozen=True, kw_only=True, slots=True)
class FrameRecord:
    """What the index says of one stored frame."""

    name: str
    video: str
    source: str
    slot: int  # its batch in the pixels file, which fills in the order that threads finish
    box: tuple[int, int, int, int]  # left, top, width and height, within the encoded image
    image_digest: str
    mask_digest: str
    class_pixels: NDArray[np.int64]


class Draft:
    def __init__(self, folder: Path, classes: Sequence[str]) -> None:
        self.folder = folder
        self._classes = list(classes)
        self._file = pa.OSFile(str(folder / PIXELS), "wb")
        self._writer = pa.ipc.new_file(self._file, PIXELS_SCHEMA)
        self._writing = threading.Lock()
        self._count = 0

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
        """Store one frame, from any thread. `pixels` lie in `encoded` from `corner` (x, y) on."""
        mask_bytes = mask.to_bytes()
        cells = [_byte_column([cell], pa.large_binary()) for cell in (encoded, mask_bytes)]
        batch = pa.RecordBatch.from_arrays(cells, schema=PIXELS_SCHEMA)
        with self._writing:
            self._writer.write_batch(batch)
            slot, self._count = self._count, self._count + 1
        return FrameRecord(
            name=name,
            video=video,
            source=source,
            slot=slot,
            box=(*corner, mask.shape[1], mask.shape[0]),
            # SHA-256 of the pixels would take a third as long as decoding a JPEG does.
            image_digest=xxh3_128_hexdigest(np.ascontiguousarray(pixels).data),
            mask_digest=xxh3_128_hexdigest(mask_bytes),
            class_pixels=mask.pixels_per_class(len(self._classes)),
        )

    def close(self) -> None:
        self._file.close()

    def finish(
        self,
        entries: Sequence[FrameRecord],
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
            key: [getattr(entry, key) for entry in entries] for key in ("name", "video", "source")
        }
        texts = {**names, "split": splits, **{f"fold{k}": fold for k, fold in enumerate(folds)}}
        columns = {
            key: _byte_column([text.encode() for text in column], pa.large_string())
            for key, column in texts.items()
        }
        numbers = np.array([(entry.slot, *entry.box) for entry in entries])
        for key, column in zip(("slot", "left", "top", "width", "height"), numbers.T, strict=True):
            columns[key] = _number_column(column)
        counts = _number_column(np.concatenate([entry.class_pixels for entry in entries]))
        columns["class_pixels"] = pa.FixedSizeListArray.from_arrays(counts, len(self._classes))
        index = pa.Table.from_arrays(list(columns.values()), list(columns))
        with pa.ipc.new_file(self.folder / INDEX, index.schema) as writer:
            writer.write_table(index)
        digest = json_digest([self._classes, _content(entries, unlabelled), splits, folds])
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


def _byte_column(cells: Sequence[bytes], kind: pa.DataType) -> pa.Array:
    """From buffers: `pa.array` imports pandas, which takes as long as 300 frames do."""
    offsets = np.array([0, *accumulate(map(len, cells))], np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(cells))]
    return pa.Array.from_buffers(kind, len(cells), buffers)


def _number_column(numbers: NDArray[np.int64]) -> pa.Array:
    data = pa.py_buffer(np.ascontiguousarray(numbers, np.int64))
    return pa.Array.from_buffers(pa.int64(), len(numbers), [None, data])


def _content(entries: Sequence[FrameRecord], unlabelled: Mapping[str, list[str]]) -> list[object]:
    """All that a stage can see of the frames. Videos and sources count as groups, not by name."""
    videos: dict[tuple[str, str], int] = {}
    sources: dict[str, int] = {}
    frames = [
        (
            entry.image_digest,
            entry.mask_digest,
            entry.box[2:],
            videos.setdefault((entry.source, entry.video), len(videos)),
            sources.setdefault(entry.source, len(sources)),
        )
        for entry in entries
    ]
    return [frames, [unlabelled.get(source, []) for source in sources]]
