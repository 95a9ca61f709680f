"""How much the best of several equal trials leads by luck, in standard errors.

The trials are taken to be independent. Those of a search are alike, which lessens their luck.
"""

from functools import lru_cache

import numpy as np

BISECTION_STEPS = 40
MAX_QUANTILE = 1e5
MAX_COUNTED_KEYS = 40  # more would round a probability to 1
RANDOM_STARTUP_TRIALS = 10  # before TPE uses any score
# In `benchmarks.verdict`, a trial of TPE finds at most as much luck as this many independent ones.
TPE_TRIAL_WEIGHT = 3


def count_candidates(trials: int, sampler: str, keys: int) -> int:
    """Return among how many independent trials a search has in effect selected.

    An adaptive sampler learns each key's lucky side, and heads for the luckiest corner of the
    space. A Gaussian process gets there within few trials, as if it had tried every corner.
    """
    corners = 1 << min(keys, trials - 1, MAX_COUNTED_KEYS)
    if sampler == "gp":
        return max(trials, corners)
    if sampler == "tpe":
        adaptive = max(trials - RANDOM_STARTUP_TRIALS, 0)
        weighted = trials - adaptive + TPE_TRIAL_WEIGHT * adaptive
        return max(trials, min(weighted, corners))
    return trials


@lru_cache(maxsize=1024)
def max_t_quantile(level: float, count: int, degrees_of_freedom: float) -> float:
    """Return a quantile of the largest of `count` normal errors over an estimated standard error.

    This is the studentized maximum. For one error it is Student's t. `level` must be above 0.5.
    """
    from scipy.special import ndtr

    # The estimate over the true standard error has a chi distribution, here on a log scale.
    log_scale = np.linspace(-15, 4, 400) / np.sqrt(degrees_of_freedom)
    scale = np.exp(log_scale)
    density = np.exp(degrees_of_freedom * (log_scale - (scale**2 - 1) / 2))
    density /= density.sum()

    low, high = 0.0, MAX_QUANTILE
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        if density @ ndtr(middle * scale) ** count < level:
            low = middle
        else:
            high = middle
    return high


def expected_maximum(count: int) -> float:
    """Return the mean of the largest of `count` standard normal errors, by Blom's approximation."""
    from scipy.special import ndtri

    return float(ndtri((count - 0.375) / (count + 0.25)))
