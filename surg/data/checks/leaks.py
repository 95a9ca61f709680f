"""Finds leaks: the same frame or video in more than one split.

`find_leaks` is the one detector. Its callers choose what counts as the same, by giving it a key
per frame, such as an image's digest or a video's name.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from xxhash import xxh3_128_intdigest

from surg.data.checks.duplicates import find_duplicates
from surg.data.store.dataset import HELD_OUT_SPLITS, UNUSED, Dataset


@dataclass(frozen=True)
class Leak:
    """Frames that have the same key, and are in more than one split."""

    rows: list[int]  # all frames with the key, including those in no split
    rows_by_split: dict[str, list[int]]


def find_leaks(keys: Sequence[Hashable | None], splits: Sequence[str | None]) -> list[Leak]:
    """Return a leak for each key that is in more than one split, in order of first appearance.

    A frame cannot leak if its key is None, or if its split is None or `UNUSED`.
    """
    leaks = []
    for rows in find_duplicates(keys):
        rows_by_split: dict[str, list[int]] = {}
        for row in rows:
            split = splits[row]
            if split and split != UNUSED:
                rows_by_split.setdefault(split, []).append(row)
        if len(rows_by_split) > 1:
            leaks.append(Leak(rows, rows_by_split))
    return leaks


def rows_seen_in_training(keys: Sequence[Hashable | None], splits: Sequence[str]) -> list[int]:
    """Return the validation and test rows that have the key of a training row, in order."""
    rows = []
    for leak in find_leaks(keys, splits):
        if "train" in leak.rows_by_split:
            for split in HELD_OUT_SPLITS:
                rows += leak.rows_by_split.get(split, [])
    return sorted(rows)


def find_leaked_frames(
    dataset: Dataset, fold: int | None, other: Dataset, other_fold: int | None
) -> list[str]:
    """Return the names of `other`'s validation and test frames that `dataset` trains on.

    Each dataset is split when it is imported, so one may hold out what another trains on.
    """
    trained = _fingerprints(dataset, fold, ["train"])
    held_out = _fingerprints(other, other_fold, HELD_OUT_SPLITS)
    # This runs for every trial, so only frames that share a fingerprint are read and hashed.
    shared = set().union(*trained.values()) & set().union(*held_out.values())
    candidates = [(dataset, row, "train") for row in trained if trained[row] & shared]
    candidates += [(other, row, "val") for row in held_out if held_out[row] & shared]
    digests = [xxh3_128_intdigest(owner.encoded(row)[0]) for owner, row, _ in candidates]
    splits = [split for _, _, split in candidates]
    leaked = [candidates[index] for index in rows_seen_in_training(digests, splits)]
    return [other.index["name"][row].as_py() for _, row, _ in leaked]


def _fingerprints(
    dataset: Dataset, fold: int | None, splits: Sequence[str]
) -> dict[int, set[Hashable]]:
    """Return, by row, two cheap keys. A second import of a frame matches at least one of them.

    A relabelled frame keeps its name, and a renamed one keeps the areas of its classes. Frames
    with only background are left out, since blank frames are identical in any two datasets.
    """
    sources = dataset.index["source"].to_pylist()
    names = dataset.index["name"].to_pylist()
    class_pixels = dataset.class_pixels().tolist()
    fingerprints: dict[int, set[Hashable]] = {}
    for row, split in enumerate(dataset.splits(fold)):
        if split in splits and any(class_pixels[row][1:]):
            areas = tuple(sorted(filter(None, class_pixels[row])))
            fingerprints[row] = {(sources[row], names[row]), areas}
    return fingerprints
