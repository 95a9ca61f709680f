"""Masks as runs of equal pixels. Counting, relabelling and hashing then cost next to nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


def _starts(values: NDArray[Any]) -> NDArray[np.intp]:
    return np.concatenate(([0], np.flatnonzero(values[1:] != values[:-1]) + 1))


@dataclass(frozen=True)
class RunLengthMask:
    shape: tuple[int, int]  # height, width
    values: NDArray[Any]
    lengths: NDArray[np.intp]

    @classmethod
    def of(cls, mask: NDArray[Any]) -> Self:
        flat = mask.ravel()
        starts = _starts(flat)
        return cls(
            (mask.shape[0], mask.shape[1]), flat[starts], np.append(starts[1:], flat.size) - starts
        )

    def with_values(self, values: NDArray[Any]) -> "RunLengthMask":
        """Runs that become equal are joined, so that equal masks have equal bytes."""
        starts = _starts(values)
        return RunLengthMask(self.shape, values[starts], np.add.reduceat(self.lengths, starts))

    def pixels_per_class(self, class_count: int) -> NDArray[np.int64]:
        counts = np.bincount(self.values, self.lengths, minlength=class_count)
        return counts[:class_count].astype(np.int64)

    def to_array(self) -> NDArray[Any]:
        return np.repeat(self.values, self.lengths).reshape(self.shape)

    def to_bytes(self) -> bytes:
        return self.lengths.astype("<u4").tobytes() + self.values.astype(np.uint8).tobytes()

    @classmethod
    def from_bytes(cls, shape: tuple[int, int], data: bytes) -> Self:
        count = len(data) // 5
        lengths = np.frombuffer(data, "<u4", count).astype(np.intp)
        return cls(shape, np.frombuffer(data, np.uint8, count, offset=4 * count), lengths)


def align(masks: Sequence[RunLengthMask]) -> tuple[list[NDArray[Any]], NDArray[np.intp]]:
    """Cut masks of one shape at each other's ends: each mask's values, and the shared lengths."""
    own_ends = [np.cumsum(mask.lengths) for mask in masks]
    ends = np.unique(np.concatenate(own_ends))
    values = [m.values[np.searchsorted(own, ends)] for m, own in zip(masks, own_ends, strict=True)]
    return values, np.diff(ends, prepend=0)
