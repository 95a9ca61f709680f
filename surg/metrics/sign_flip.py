"""The confidence interval of a paired sign-flip test, for a weighted mean of differences."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

MAX_FLIPS = 4096  # all the flips of 12 pairs; more pairs get a random sample


def sign_flip_interval(
    contributions: NDArray[np.float64], weights: NDArray[np.float64], tail: float
) -> tuple[float, float, float]:
    """Return the lowest and highest mean that the test accepts, and the chance beyond each.

    A pair's contribution is its difference times its weight. The test is exact if the differences
    are independent and symmetric around one value, however unequal their weights and variances.
    The chance is `tail`, or more if the pairs are too few to reach it.

    A flip moves the sum past the observed one where the tested value passes the mean of the flipped
    pairs. So the bounds are quantiles of the means of all subsets.
    """
    contributions, weights = contributions[weights > 0], weights[weights > 0]
    subsets = _nonempty_subsets(len(weights))  # subsets × pairs
    means = np.sort((subsets @ contributions) / (subsets @ weights))
    flip_count = len(means) + 1  # with the observed signs
    rank = max(int(tail * flip_count), 1)
    return float(means[rank - 1]), float(means[-rank]), max(tail, rank / flip_count)


@lru_cache(maxsize=8)
def _nonempty_subsets(size: int) -> NDArray[np.float64]:
    """Return subsets as rows of 0 and 1. A random sample is the same each time."""
    if 2**size <= MAX_FLIPS:
        bits = (np.arange(2**size)[:, None] >> np.arange(size)) & 1
    else:
        bits = np.random.default_rng(0).integers(2, size=(MAX_FLIPS, size))
    subsets: NDArray[np.float64] = bits[bits.any(1)].astype(float)
    return subsets
