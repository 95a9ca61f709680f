"""Datasets are split without knowing of each other, so one may hold out another's training."""

from collections.abc import Hashable

from xxhash import xxh3_128_intdigest

from surg.data.store.dataset import Dataset


def _marks(dataset: Dataset, fold: int | None, splits: set[str]) -> dict[int, set[Hashable]]:
    """What another import of a frame keeps: its name if relabelled, and its areas if renamed."""
    sources, names = (dataset.index[column].to_pylist() for column in ("source", "name"))
    areas = dataset.class_pixels().tolist()
    return {
        row: {(sources[row], names[row]), tuple(sorted(filter(None, areas[row])))}
        for row, split in enumerate(dataset.splits(fold))
        if split in splits and any(areas[row][1:])  # blank frames are alike everywhere
    }


def leaked_frames(
    dataset: Dataset, fold: int | None, other: Dataset, other_fold: int | None
) -> list[str]:
    """The names of `other`'s validation and test frames that are training frames of `dataset`."""
    trained, held_out = _marks(dataset, fold, {"train"}), _marks(other, other_fold, {"val", "test"})
    # Every trial plans, so only the pictures of frames with a mark in common are read.
    common = set().union(*trained.values()) & set().union(*held_out.values())
    ours, theirs = (
        {row: xxh3_128_intdigest(each.encoded(row)[0]) for row in marks if marks[row] & common}
        for each, marks in ((dataset, trained), (other, held_out))
    )
    seen = set(ours.values())
    return [other.index["name"][row].as_py() for row, digest in theirs.items() if digest in seen]
