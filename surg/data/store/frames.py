"""Decodes a dataset at one size into an Arrow file, which workers share by memory-mapping."""

import json
import mmap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from surg.cores import usable_cores
from surg.data.store.dataset import Dataset
from surg.progress import ReportProgress, ignore_progress

Rows = NDArray[np.int64]  # indices of frames
Pixels = NDArray[np.uint8]

FRAMES_PER_BATCH = 64
MAX_RESIDENT_BYTES = 2**29  # of the mapped file; beyond that, its pages are given back


def pixel_view(image: Image.Image) -> Pixels:
    """Return Pillow's own buffer as (H, W, 1) or (H, W, 4). RGB has a fourth byte of padding.

    `np.asarray` would copy it while holding the GIL, which stalls the other decoding threads.
    """
    try:
        data = pa.array(image).buffers()[-1]
    except ValueError:  # Pillow keeps a very large image in pieces
        data = image.tobytes("raw", "RGBX" if image.mode == "RGB" else image.mode)
    return np.frombuffer(data, np.uint8).reshape(image.height, image.width, -1)


def resize_image(image: Image.Image, size: tuple[int, int]) -> Pixels:
    """Resize an image to (height, width), as training, scoring and prediction all must."""
    return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR))


def resize_mask(mask: Image.Image, size: tuple[int, int]) -> Pixels:
    return np.asarray(mask.resize(size[::-1], Image.Resampling.NEAREST))


def decode_dataset(
    dataset: Dataset,
    size: tuple[int, int],
    fold: int | None,
    path: Path,
    report: ReportProgress = ignore_progress,
) -> None:
    """Write the file that `Frames` reads. It holds no file names, so only content counts."""
    class_count = len(dataset.classes)
    pixel_count = size[0] * size[1]
    sources = dataset.index["source"].to_pylist()
    video_keys = list(zip(sources, dataset.index["video"].to_pylist(), strict=True))
    video_numbers = {key: number for number, key in enumerate(dict.fromkeys(video_keys))}
    metadata = {
        "size": size,
        "classes": dataset.classes,
        "split": dataset.splits(fold),
        "video": [video_numbers[key] for key in video_keys],
        "unlabelled": [
            [dataset.classes.index(name) for name in dataset.unlabelled.get(source, [])]
            for source, _ in video_numbers
        ],
    }
    bytes_per_row = {"image": pixel_count * 3, "mask": pixel_count, "present": class_count}
    schema = pa.schema(
        [(name, pa.binary(width)) for name, width in bytes_per_row.items()],
        metadata={"surg": json.dumps(metadata)},
    )

    def decode(row: int) -> dict[str, bytes]:
        mask = resize_mask(dataset.mask(row), size)
        present = np.bincount(mask.ravel(), minlength=class_count)[:class_count] > 0
        image = resize_image(dataset.image(row), size)
        return {"image": image.tobytes(), "mask": mask.tobytes(), "present": present.tobytes()}

    with pa.ipc.new_file(path, schema) as writer, ThreadPoolExecutor(usable_cores()) as pool:
        for start in range(0, len(dataset), FRAMES_PER_BATCH):
            stop = min(start + FRAMES_PER_BATCH, len(dataset))
            rows = list(pool.map(decode, range(start, stop)))
            writer.write_batch(pa.RecordBatch.from_pylist(rows, schema))
            report("data", stop, len(dataset))


class Frames:
    """Decoded frames, in the dataset's row order."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._bytes_read = 0  # since the pages were last given back
        self._table = pa.ipc.open_file(pa.py_buffer(self._mapped)).read_all()
        metadata = json.loads(self._table.schema.metadata[b"surg"])
        self.size: tuple[int, int] = (metadata["size"][0], metadata["size"][1])
        self.classes: list[str] = metadata["classes"]
        self.split = np.array(metadata["split"])
        self.video: Rows = np.array(metadata["video"])  # numbered in order of first appearance
        # (frames, classes): whether the mask shows the class at this size.
        self.present = np.concatenate(self._chunks("present")).astype(bool)
        # (videos, classes): classes that may be in view there without being labelled.
        self.unlabelled = np.zeros((len(metadata["unlabelled"]), len(self.classes)), dtype=bool)
        for video, classes in enumerate(metadata["unlabelled"]):
            self.unlabelled[video, classes] = True
        self._images = self._chunks("image")
        self._masks = self._chunks("mask")

    def _chunks(self, column: str) -> list[Pixels]:
        """Return a (frames, bytes) view of each record batch of a column, without copying."""
        views = []
        for chunk in self._table[column].chunks:
            _, data = chunk.buffers()
            flat = np.frombuffer(data, np.uint8, len(chunk) * chunk.type.byte_width)
            views.append(flat.reshape(len(chunk), -1))
        return views

    def _gather(self, chunks: list[Pixels], rows: Rows) -> Pixels:
        pixels = np.stack([chunks[row // FRAMES_PER_BATCH][row % FRAMES_PER_BATCH] for row in rows])
        self._bytes_read += pixels.nbytes
        if min(self._bytes_read, len(self._mapped)) > MAX_RESIDENT_BYTES:
            self._mapped.madvise(mmap.MADV_DONTNEED)
            self._bytes_read = 0
        return pixels

    def rows(self, split: str) -> Rows:
        return np.flatnonzero(self.split == split)

    def images(self, rows: Rows) -> Pixels:
        """Return the frames as (N, H, W, 3)."""
        return self._gather(self._images, rows).reshape(len(rows), *self.size, 3)

    def masks(self, rows: Rows) -> Pixels:
        """Return the masks as (N, H, W), in the dataset's class ids."""
        return self._gather(self._masks, rows).reshape(len(rows), *self.size)
