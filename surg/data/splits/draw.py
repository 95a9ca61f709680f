"""Assigns videos to splits and folds. Given splits stay, and the rest are drawn from a seed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from surg.data.checks.findings import counted
from surg.data.splits.partition import BoolArray, IntArray, PartitionProblem, partition
from surg.data.store.dataset import HELD_OUT_SPLITS, SPLITS, UNUSED
from surg.errors import UserError

HELD_OUT_SHARE = 0.15  # of the frames, for validation and again for test
# How much each split needs a class. Training outweighs all else: it cannot learn what it lacks.
SPLIT_PRIORITIES = np.array([600.0, 1.1, 1.0])
TRAIN, VAL, TEST = range(len(SPLITS))


@dataclass(frozen=True, kw_only=True)
class VideoSummary:
    source: str
    frames: int
    present: BoolArray  # (classes,), without background
    split: str | None  # as published or as the user gives it
    fold: int | None  # the published fold in which this is a test video


def draw_splits(
    videos: Sequence[VideoSummary], published_folds: dict[str, int], folds: int | None, seed: int
) -> tuple[list[str], list[list[str]]]:
    """Return each video's split, and for each fold, each video's split in it.

    Args:
        published_folds: The number of folds of each source that was published with some.
        folds: The number of folds that the user asks for.
    """
    sources_with_test = {video.source for video in videos if video.split == "test"}
    first_fold = min((video.fold for video in videos if video.fold is not None), default=None)

    def given_split(video: VideoSummary) -> str | None:
        # Without a published test set, the first published fold stands in for one.
        in_first_fold = first_fold is not None and video.fold == first_fold
        return "test" if in_first_fold and video.source not in sources_with_test else video.split

    splits = _draw_missing_splits(videos, [given_split(video) for video in videos], seed)

    fold_count = max(published_folds.values(), default=0) or folds or 0
    if folds and folds != fold_count:
        raise UserError(
            f"--folds {folds} does not fit {', '.join(published_folds)}, which has "
            f"{fold_count} published folds. Leave it out, or give --folds {fold_count}."
        )
    needs_fold = [
        index
        for index, video in enumerate(videos)
        if folds and video.source not in published_folds and video.split != "test"
    ]
    drawn_folds = draw_folds([videos[index] for index in needs_fold], fold_count, seed)
    fold_of_video = dict(zip(needs_fold, drawn_folds, strict=True))

    def given_split_in_fold(fold: int, index: int) -> str | None:
        video = videos[index]
        if video.source in published_folds:
            if video.fold is None:
                return UNUSED
            return "test" if video.fold == fold else None
        if index not in fold_of_video:
            return splits[index]
        if fold_of_video[index] != fold:
            return None
        # A given test set stays the test set, so there the folds rotate validation.
        return "val" if video.source in sources_with_test else "test"

    given_by_fold = [
        [given_split_in_fold(fold, index) for index in range(len(videos))]
        for fold in range(fold_count)
    ]
    if first_fold is not None and not folds and sources_with_test.isdisjoint(published_folds):
        # The stored split is then one of the folds, and must be exactly that fold.
        given_by_fold[first_fold] = list(splits)
    splits_by_fold = [
        _draw_missing_splits(videos, given, seed, draw_test=False) for given in given_by_fold
    ]
    return splits, splits_by_fold


def _draw_missing_splits(
    videos: Sequence[VideoSummary],
    given: Sequence[str | None],
    seed: int,
    *,
    draw_test: bool = True,
) -> list[str]:
    """Return each video's split, drawing those that a source lacks from its training videos."""
    splits = [split or "train" for split in given]
    pool_indices = [index for index, split in enumerate(splits) if split == "train"]
    if not pool_indices:
        return splits
    pool = [videos[index] for index in pool_indices]

    held_out_by_source: dict[str, set[str]] = {}
    already_present = np.zeros((len(SPLITS), len(videos[0].present)), bool)  # (splits, classes)
    for video, split in zip(videos, splits, strict=True):
        if split in HELD_OUT_SPLITS:
            held_out_by_source.setdefault(video.source, set()).add(split)
            already_present[SPLITS.index(split)] |= video.present

    stratum_names, strata = _stratify(pool, len(SPLITS), never_pooled=set(held_out_by_source))
    shares = np.zeros((len(stratum_names), len(SPLITS)))
    max_videos = np.full(shares.shape, len(pool))
    for stratum, name in enumerate(stratum_names):
        held_out = held_out_by_source.get(name, set())
        if "val" not in held_out:
            shares[stratum, VAL] = HELD_OUT_SHARE
        if "test" not in held_out and draw_test:
            shares[stratum, TEST] = HELD_OUT_SHARE
        shares[stratum, TRAIN] = 1 - shares[stratum].sum()
        if held_out:
            # Results stay comparable with papers only if most training videos stay in training.
            max_videos[stratum, [VAL, TEST]] = max(1, np.count_nonzero(strata == stratum) // 3)

    problem = PartitionProblem(
        sizes=np.array([video.frames for video in pool]),
        present=np.array([video.present for video in pool]),
        strata=strata,
        shares=shares,
        max_videos=max_videos,
        already_present=already_present,
        priorities=SPLIT_PRIORITIES,
    )
    groups = partition(problem, np.random.default_rng(seed))
    for index, group in zip(pool_indices, groups, strict=True):
        splits[index] = SPLITS[group]
    return splits


def draw_folds(videos: Sequence[VideoSummary], fold_count: int, seed: int) -> list[int]:
    """Return the fold in which each video is held out."""
    if not videos:
        return []
    if len(videos) < fold_count:
        raise UserError(
            f"--folds {fold_count} needs a video for each fold, and there is a total of "
            f"{counted(len(videos), 'video')} to divide. Ask for fewer folds."
        )
    stratum_names, strata = _stratify(videos, fold_count, never_pooled=set())
    problem = PartitionProblem(
        sizes=np.array([video.frames for video in videos]),
        present=np.array([video.present for video in videos]),
        strata=strata,
        shares=np.full((len(stratum_names), fold_count), 1 / fold_count),
        max_videos=np.full((len(stratum_names), fold_count), len(videos)),
        already_present=np.zeros((fold_count, len(videos[0].present)), bool),
        priorities=np.ones(fold_count),
    )
    return list(partition(problem, np.random.default_rng(seed)))


def _stratify(
    videos: Sequence[VideoSummary], group_count: int, never_pooled: set[str]
) -> tuple[list[str], IntArray]:
    """Return the names of the strata, and each video's stratum.

    Each source is a stratum. Sources with fewer videos than groups are pooled in one, named ''.
    """
    video_counts = Counter(video.source for video in videos)
    indices: dict[str, int] = {}
    strata = []
    for video in videos:
        is_pooled = video_counts[video.source] < group_count and video.source not in never_pooled
        name = "" if is_pooled else video.source
        strata.append(indices.setdefault(name, len(indices)))
    return list(indices), np.array(strata)
