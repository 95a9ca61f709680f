"""Summarises datasets for `surg data show` and `surg data list`."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from surg.data.store.catalog import dataset_by_id, dataset_names, open_dataset, sweeps_by_dataset
from surg.data.store.dataset import SPLITS, Dataset
from surg.errors import UserError


def summarise(dataset: Dataset, fold: int | None = None) -> dict[str, Any]:
    """Return a dataset's counts of frames, videos and classes, as `--json` prints them."""
    splits = np.array(dataset.splits(fold))
    pixels = dataset.class_pixels()  # (frames, classes)
    sources = dataset.index["source"].to_pylist()
    videos = set(zip(sources, dataset.index["video"].to_pylist(), splits.tolist(), strict=True))
    video_counts = Counter(split for _, _, split in videos)

    def by_class(counts: np.ndarray) -> dict[str, int]:
        return dict(zip(dataset.classes, counts.sum(axis=0).tolist(), strict=True))

    return {
        "id": dataset.id,
        "digest": dataset.digest,
        "frames": {split: int((splits == split).sum()) for split in SPLITS},
        "videos": {split: video_counts[split] for split in SPLITS},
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


def list_datasets() -> list[dict[str, Any]]:
    """Describe every named dataset, and then the earlier versions that sweeps still use."""
    sweeps = sweeps_by_dataset()
    rows = [
        _describe_dataset(name, partial(open_dataset, name), sweeps) for name in dataset_names()
    ]
    for dataset_id in sorted(sweeps.keys() - {row["id"] for row in rows}):
        row = _describe_dataset(None, partial(dataset_by_id, dataset_id), sweeps)
        if "problem" not in row:
            rows.append(row)
    return rows


def _describe_dataset(
    name: str | None, load_dataset: Callable[[], Dataset], sweeps: dict[str, list[str]]
) -> dict[str, Any]:
    try:
        dataset = load_dataset()
        return {
            "name": name,
            "id": dataset.id,
            "frames": len(dataset),
            "classes": len(dataset.classes) - 1,
            "bytes": sum(path.stat().st_size for path in dataset.folder.rglob("*.*")),
            "sources": dataset.index["source"].unique().to_pylist(),
            "sweeps": sweeps.get(dataset.id, []),
        }
    except UserError as error:  # one damaged dataset must not hide the others
        return {"name": name, "id": None, "problem": str(error), "sweeps": []}
