"""A dataset in numbers."""

from collections import Counter
from typing import Any

import numpy as np

from surg.data.dataset import SPLITS, Dataset


def summarise(dataset: Dataset, fold: int | None = None) -> dict[str, Any]:
    splits = np.array(dataset.splits(fold))
    pixels = dataset.class_pixels()
    sources = dataset.index["source"].to_pylist()
    videos = set(zip(sources, dataset.index["video"].to_pylist(), splits.tolist(), strict=True))

    def by_class(counts: np.ndarray) -> dict[str, int]:
        return dict(zip(dataset.classes, counts.sum(axis=0).tolist(), strict=True))

    return {
        "id": dataset.id,
        "digest": dataset.digest,
        "frames": {split: int((splits == split).sum()) for split in SPLITS},
        "videos": {split: sum(video[2] == split for video in videos) for split in SPLITS},
        "classes": dataset.classes,
        "class_frames": by_class(pixels > 0),
        "class_frames_by_split": {split: by_class(pixels[splits == split] > 0) for split in SPLITS},
        "class_pixels": by_class(pixels),
        "sources": dict(Counter(sources)),
        "unlabelled": dataset.unlabelled,
        "folds": dataset.fold_count,
        "tasks": dataset.tasks,
        "notes": dataset.notes,
    }


def disk_bytes(dataset: Dataset) -> int:
    return sum(path.stat().st_size for path in dataset.folder.iterdir())
