"""A dataset decoded at one size: an Arrow file that workers memory-map, and so share."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from surg.data.store.dataset import Dataset
from surg.progress import ReportProgress, ignore_progress

Rows = NDArray[np.int64]
Pixels = NDArray[np.uint8]

FRAMES_PER_BATCH = 64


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
    """The one resampling that training, scoring and prediction share. `size` is height, width."""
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
    """Write the file that `Frames` reads. It holds content alone, and no name of a file."""
    class_count, pixels = len(dataset.classes), size[0] * size[1]
    sources = dataset.index["source"].to_pylist()
    video_keys = list(zip(sources, dataset.index["video"].to_pylist(), strict=True))
    video_numbers = {key: number for number, key in enumerate(dict.fromkeys(video_keys))}
    facts = {
        "size": size,
        "classes": dataset.classes,
        "split": dataset.splits(fold),
        "video": [video_numbers[key] for key in video_keys],
        "unlabelled": [
            [dataset.classes.index(name) for name in dataset.unlabelled.get(source, [])]
            for source, _ in video_numbers
        ],
    }
    widths = {"image": pixels * 3, "mask": pixels, "present": class_count}
    schema = pa.schema(
        [(name, pa.binary(width)) for name, width in widths.items()],
        metadata={"surg": json.dumps(facts)},
    )

    def decode(row: int) -> dict[str, bytes]:
        mask = resize_mask(dataset.mask(row), size)
        present = np.bincount(mask.ravel(), minlength=class_count)[:class_count] > 0
        image = resize_image(dataset.image(row), size)
        return {"image": image.tobytes(), "mask": mask.tobytes(), "present": present.tobytes()}

    with pa.ipc.new_file(path, schema) as writer, ThreadPoolExecutor(pa.cpu_count()) as pool:
        for start in range(0, len(dataset), FRAMES_PER_BATCH):
            stop = min(start + FRAMES_PER_BATCH, len(dataset))
            rows = list(pool.map(decode, range(start, stop)))
            writer.write_batch(pa.RecordBatch.from_pylist(rows, schema))
            report("data", stop, len(dataset))


class Frames:
    """Decoded frames, in the dataset's row order."""

    def __init__(self, path: Path) -> None:
        self._table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        facts = json.loads(self._table.schema.metadata[b"surg"])
        self.size: tuple[int, int] = (facts["size"][0], facts["size"][1])
        self.classes: list[str] = facts["classes"]
        self.split = np.array(facts["split"])
        self.video: Rows = np.array(facts["video"])  # numbered in order of first appearance
        # Frames × classes: whether the mask shows the class at this size.
        self.present = np.concatenate(self._chunks("present")).astype(bool)
        # Videos × classes: classes that may be in view there without being labelled.
        self.unlabelled = np.zeros((len(facts["unlabelled"]), len(self.classes)), dtype=bool)
        for video, classes in enumerate(facts["unlabelled"]):
            self.unlabelled[video, classes] = True
        self._images, self._masks = self._chunks("image"), self._chunks("mask")

    def _chunks(self, column: str) -> list[Pixels]:
        return [
            np.frombuffer(chunk.buffers()[1], np.uint8, len(chunk) * chunk.type.byte_width).reshape(
                len(chunk), -1
            )
            for chunk in self._table[column].chunks
        ]

    @staticmethod
    def _gather(chunks: list[Pixels], rows: Rows) -> Pixels:
        return np.stack([chunks[row // FRAMES_PER_BATCH][row % FRAMES_PER_BATCH] for row in rows])

    def rows(self, split: str) -> Rows:
        return np.flatnonzero(self.split == split)

    def images(self, rows: Rows) -> Pixels:
        """Rows × height × width × RGB."""
        return self._gather(self._images, rows).reshape(len(rows), *self.size, 3)

    def masks(self, rows: Rows) -> Pixels:
        """Rows × height × width, in the dataset's class ids."""
        return self._gather(self._masks, rows).reshape(len(rows), *self.size)
