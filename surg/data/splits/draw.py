"""Splits and folds, by video. What is published or stated stays; the rest is drawn from a seed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from surg.data.findings import counted
from surg.data.splits.partition import Deal, Flags, Ints, partition
from surg.data.store.dataset import SPLITS, UNUSED
from surg.errors import UserError

HELD_OUT_SHARE = 0.15  # of the frames, for validation and again for test
# Training outweighs all else: a class that it lacks cannot be learned.
PRIORITIES = np.array([600.0, 1.1, 1.0])
DRAWN = (None, "train")


@dataclass(frozen=True, kw_only=True)
class Video:
    source: str
    frames: int
    shows: Flags  # by class, without background
    split: str | None  # as published or stated
    fold: int | None  # the published fold that tests on it


def draw_splits(
    videos: Sequence[Video], published_folds: dict[str, int], folds: int | None, seed: int
) -> tuple[list[str], list[list[str]]]:
    """Each video's split, and its split in each fold. `published_folds` counts them by source."""
    tested = {video.source for video in videos if video.split == "test"}
    in_fold = [video.fold for video in videos if video.fold is not None]
    # Without a published test set, the first published fold stands in for one.
    stated = [
        "test" if v.source not in tested and in_fold and v.fold == min(in_fold) else v.split
        for v in videos
    ]
    splits = _complete(videos, stated, seed)

    fold_count = max(published_folds.values(), default=0) or folds or 0
    if folds and folds != fold_count:
        raise UserError(
            f"--folds {folds} does not fit {', '.join(published_folds)}, which has "
            f"{fold_count} published folds. Leave it out, or give --folds {fold_count}."
        )
    rotating = [i for i, v in enumerate(videos) if folds and v.source not in published_folds]
    pool = [place for place in rotating if videos[place].split != "test"]
    parts = dict(zip(pool, _deal_folds([videos[i] for i in pool], fold_count, seed), strict=True))

    def stated_in(fold: int, place: int, video: Video) -> str | None:
        if video.source in published_folds:
            return UNUSED if video.fold is None else "test" if video.fold == fold else None
        if place not in parts:
            return splits[place]
        # A stated test set stays the test set, so there the folds rotate validation.
        held_out = "val" if video.source in tested else "test"
        return held_out if parts[place] == fold else None

    by_fold = [[stated_in(k, *each) for each in enumerate(videos)] for k in range(fold_count)]
    if in_fold and not folds and not tested & set(published_folds):
        # The stored split is then one of the folds, and must be exactly that fold.
        by_fold[min(in_fold)] = list(splits)
    return splits, [_complete(videos, each, seed, may_add_test=False) for each in by_fold]


def _complete(
    videos: Sequence[Video], stated: Sequence[str | None], seed: int, *, may_add_test: bool = True
) -> list[str]:
    """Give each source the splits that it lacks, from its training videos."""
    pool = [place for place, split in enumerate(stated) if split in DRAWN]
    splits = [split or "train" for split in stated]
    if not pool:
        return splits
    stated_splits: dict[str, set[str | None]] = {}
    for video, split in zip(videos, stated, strict=True):
        stated_splits.setdefault(video.source, set()).add(split)
    apart = {source for source, splits in stated_splits.items() if splits & {"val", "test"}}
    names, sources = _strata([videos[place] for place in pool], len(SPLITS), apart)
    shares = np.zeros((len(names), len(SPLITS)))
    most = np.full(shares.shape, len(pool))
    for number, name in enumerate(names):
        has = stated_splits.get(name, set())
        shares[number, 1] = HELD_OUT_SHARE * ("val" not in has)
        shares[number, 2] = HELD_OUT_SHARE * ("test" not in has and may_add_test)
        shares[number, 0] = 1 - shares[number].sum()
        if name in apart:
            # Results stay comparable with papers only if most training videos remain so.
            most[number, 1:] = max(1, np.count_nonzero(sources == number) // 3)
    covered = np.zeros((len(SPLITS), len(videos[0].shows)), bool)
    for video, split in zip(videos, stated, strict=True):
        if split in ("val", "test"):
            covered[SPLITS.index(split)] |= video.shows
    deal = Deal(
        sizes=np.array([videos[place].frames for place in pool]),
        shows=np.array([videos[place].shows for place in pool]),
        sources=sources,
        shares=shares,
        most=most,
        covered=covered,
        priorities=PRIORITIES,
    )
    for place, group in zip(pool, partition(deal, np.random.default_rng(seed)), strict=True):
        splits[place] = SPLITS[group]
    return splits


def _deal_folds(videos: Sequence[Video], folds: int, seed: int) -> list[int]:
    if not videos:
        return []
    if len(videos) < folds:
        raise UserError(
            f"--folds {folds} needs a video for each fold, and there is a total of "
            f"{counted(len(videos), 'video')} to share out. Ask for fewer folds."
        )
    names, sources = _strata(videos, folds, set())
    deal = Deal(
        sizes=np.array([video.frames for video in videos]),
        shows=np.array([video.shows for video in videos]),
        sources=sources,
        shares=np.full((len(names), folds), 1 / folds),
        most=np.full((len(names), folds), len(videos)),
        covered=np.zeros((folds, len(videos[0].shows)), bool),
        priorities=np.ones(folds),
    )
    return list(partition(deal, np.random.default_rng(seed)))


def _strata(videos: Sequence[Video], groups: int, apart: set[str]) -> tuple[list[str], Ints]:
    """Each source is shared out by itself, but those too small to fill the groups go together."""
    sizes = Counter(video.source for video in videos)
    strata = [v.source if sizes[v.source] >= groups or v.source in apart else "" for v in videos]
    numbers = {name: number for number, name in enumerate(dict.fromkeys(strata))}
    return list(numbers), np.array([numbers[name] for name in strata])
