"""Divides a dataset's train and validation videos into folds. Its test videos stay as they are."""

import numpy as np

from surg.data.checks.findings import counted
from surg.data.splits.draw import VideoSummary, draw_folds
from surg.data.store.dataset import Dataset
from surg.errors import UserError

FOLD_SEED = 0  # like a stored split, folds do not change with a training's seed


def rows_by_video(dataset: Dataset, splits: list[str]) -> dict[tuple[str, str], list[int]]:
    """Return the rows of each train and validation video, by its source and name."""
    videos = zip(
        dataset.index["source"].to_pylist(), dataset.index["video"].to_pylist(), strict=True
    )
    rows: dict[tuple[str, str], list[int]] = {}
    for row, (video, split) in enumerate(zip(videos, splits, strict=True)):
        if split in ("train", "val"):
            rows.setdefault(video, []).append(row)
    return rows


def check_fold_count(dataset: Dataset, splits: list[str], count: int) -> None:
    """Raise UserError unless there is a video for each fold."""
    videos = len(rows_by_video(dataset, splits))
    if videos < count:
        fix = f"Use --folds {videos}, or" if videos > 1 else "You must"
        raise UserError(
            f"{count} folds need {count} train and validation videos, and the dataset has "
            f"{counted(videos, 'video')}. {fix} import more videos."
        )


def splits_in_fold(dataset: Dataset, splits: list[str], index: int, count: int) -> list[str]:
    """Return each frame's split when one of `count` folds is the validation split."""
    videos = rows_by_video(dataset, splits)
    shows_class = dataset.class_pixels()[:, 1:] > 0  # frames × classes
    summaries = [
        VideoSummary(
            source=source, frames=len(rows), present=shows_class[rows].any(0), split=None, fold=None
        )
        for (source, _name), rows in videos.items()
    ]
    in_fold = np.array(splits, dtype=object)
    for rows, fold in zip(videos.values(), draw_folds(summaries, count, FOLD_SEED), strict=True):
        in_fold[rows] = "val" if fold == index else "train"
    return list(in_fold)
