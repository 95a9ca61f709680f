"""Normalised surface distance (NSD), also called surface Dice, which scores a mask's edges.

A class's NSD in a frame is the share of its true and predicted boundary pixels that lie within a
tolerance of the other boundary. A boundary pixel has a neighbour above, below, left or right that
is not of its class, or is outside the frame. This is MONAI's definition, which SAR-RARP50 uses.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from surg.data.store.dataset import IGNORE

DEFAULT_TOLERANCE = 10.0  # in pixels, as in SAR-RARP50

Labels = NDArray[np.uint8]  # height × width
# Sorted pixel numbers. Each class has a plane of its own, with a margin below and to the right that
# is wider than the tolerance, so pixels are close in number only if they are close in the frame.
Boundary = NDArray[np.int64]


def frame_nsd(
    truth: Labels, predicted: Labels, tolerance: float = DEFAULT_TOLERANCE
) -> dict[int, float]:
    """Return the NSD, from 0 to 1, of each class id in either label map, except background.

    A class that is in only one of them scores 0. Ignored pixels count as background in both.
    """
    if truth.max() == IGNORE:
        is_scored = truth != IGNORE
        truth = truth * is_scored
        predicted = predicted * is_scored
    height, width = truth.shape
    tolerance = min(tolerance, math.hypot(height, width))
    margin = int(tolerance) + 1
    row_size = width + margin
    plane_size = (height + margin) * row_size
    true_boundary = _boundary(truth, row_size, plane_size)
    predicted_boundary = _boundary(predicted, row_size, plane_size)

    both = np.concatenate([true_boundary, predicted_boundary])
    missed = np.concatenate(
        [
            _beyond_tolerance(true_boundary, predicted_boundary, row_size, tolerance),
            _beyond_tolerance(predicted_boundary, true_boundary, row_size, tolerance),
        ]
    )
    totals = np.bincount(both // plane_size)  # by class id
    misses = np.bincount(missed // plane_size, minlength=len(totals))
    return {
        class_id: float(1 - misses[class_id] / totals[class_id])
        for class_id in np.flatnonzero(totals).tolist()
    }


def nsd_metrics(
    frames: Iterable[Mapping[int, float]], class_names: Sequence[str]
) -> dict[str, float]:
    """Return each class's mean `frame_nsd` in percent, and the mean of those as `nsd`."""
    scores = defaultdict(list)
    for frame in frames:
        for class_id, score in frame.items():
            scores[class_id].append(100 * score)
    by_class = {f"nsd/{class_names[id_]}": fmean(scores[id_]) for id_ in sorted(scores)}
    return {"nsd": fmean(by_class.values()), **by_class} if by_class else {}


def _boundary(labels: Labels, row_size: int, plane_size: int) -> Boundary:
    """Return the boundary pixels of all classes but background."""
    height, width = labels.shape
    padded = np.zeros((height + 2, row_size), np.uint8)
    padded[1:-1, :width] = labels
    pixels = padded.ravel()
    # Where neighbours differ, both are on a boundary.
    left = np.flatnonzero(pixels[:-1] != pixels[1:])
    upper = np.flatnonzero(pixels[:-row_size] != pixels[row_size:])
    positions = np.concatenate([left, left + 1, upper, upper + row_size])
    class_ids = pixels[positions].astype(np.int64)
    numbers = np.sort((class_ids * plane_size + positions)[class_ids > 0])
    return numbers[np.diff(numbers, prepend=0) > 0]  # np.unique takes longer


def _beyond_tolerance(
    boundary: Boundary, other: Boundary, row_size: int, tolerance: float
) -> Boundary:
    """Return the pixels of `boundary` that have no pixel of `other` within the tolerance.

    The disc around each pixel is searched row by row, which visits only boundary pixels. A distance
    transform would visit the whole frame for each class.
    """
    other = np.append(other, np.iinfo(np.int64).max)  # so that every search finds something
    reach = int(tolerance)
    for row_offset in sorted(range(-reach, reach + 1), key=abs):
        if not len(boundary):
            break
        half_width = int(math.sqrt(tolerance**2 - row_offset**2))
        first = boundary + (row_offset * row_size - half_width)
        next_found = other[other.searchsorted(first)]
        boundary = boundary[next_found > first + 2 * half_width]
    return boundary
