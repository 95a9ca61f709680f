"""Run-length encoded masks, which are cheap to store, count, relabel and hash."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

BYTES_PER_LENGTH = 4


def _run_starts(values: NDArray[Any]) -> NDArray[np.intp]:
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    return np.concatenate(([0], changes))


@dataclass(frozen=True)
class RunLengthMask:
    """A mask as runs of equal pixels, in row-major order."""

    shape: tuple[int, int]  # height, width
    values: NDArray[Any]  # (runs,)
    lengths: NDArray[np.intp]  # (runs,)

    @classmethod
    def of(cls, mask: NDArray[Any]) -> Self:
        """Encode an (H, W) array."""
        flat = mask.ravel()
        starts = _run_starts(flat)
        ends = np.append(starts[1:], flat.size)
        return cls((mask.shape[0], mask.shape[1]), flat[starts], ends - starts)

    @property
    def size(self) -> tuple[int, int]:
        """Return the width and height, in Pillow's order."""
        return self.shape[1], self.shape[0]

    def with_values(self, values: NDArray[Any]) -> "RunLengthMask":
        """Return the mask with a new value for each run.

        Neighbouring runs that become equal are joined, so that equal masks have equal bytes.
        """
        starts = _run_starts(values)
        return RunLengthMask(self.shape, values[starts], np.add.reduceat(self.lengths, starts))

    def pixels_per_class(self, class_count: int) -> NDArray[np.int64]:
        counts = np.bincount(self.values, self.lengths, minlength=class_count)
        return counts[:class_count].astype(np.int64)

    def to_array(self) -> NDArray[Any]:
        return np.repeat(self.values, self.lengths).reshape(self.shape)

    def to_bytes(self) -> bytes:
        """Return the stored form: every length in 4 bytes, then every value in one."""
        return self.lengths.astype("<u4").tobytes() + self.values.astype(np.uint8).tobytes()

    @classmethod
    def from_bytes(cls, shape: tuple[int, int], data: bytes) -> Self:
        run_count = len(data) // (BYTES_PER_LENGTH + 1)
        lengths = np.frombuffer(data, "<u4", run_count).astype(np.intp)
        values = np.frombuffer(data, np.uint8, run_count, offset=BYTES_PER_LENGTH * run_count)
        return cls(shape, values, lengths)


def align(masks: Sequence[RunLengthMask]) -> tuple[list[NDArray[Any]], NDArray[np.intp]]:
    """Split masks of one shape into the same runs. Return each mask's values, and the lengths."""
    ends_by_mask = [np.cumsum(mask.lengths) for mask in masks]
    shared_ends = np.unique(np.concatenate(ends_by_mask))
    values = [
        mask.values[np.searchsorted(ends, shared_ends)]
        for mask, ends in zip(masks, ends_by_mask, strict=True)
    ]
    return values, np.diff(shared_ends, prepend=0)
