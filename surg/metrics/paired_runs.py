"""Tests whether two variants differ, from their scores on the same seeds or folds."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from scipy import stats

ROUNDING_ERROR = 1e-9  # in points


def paired_p_value(differences: Sequence[float], *, are_folds: bool = False) -> float | None:
    """Return the two-sided p-value of a paired t-test, or None if the differences do not vary.

    Folds share training data, so their scores vary less than independent ones would. For them, the
    variance has Nadeau and Bengio's correction, which adds the ratio of scored to training data.
    """
    count = len(differences)
    if count < 2 or stdev(differences) < ROUNDING_ERROR:
        return None
    correction = 1 / (count - 1) if are_folds else 0
    standard_error = stdev(differences) * math.sqrt(1 / count + correction)
    statistic = fmean(differences) / standard_error
    return float(2 * stats.t.sf(abs(statistic), count - 1))
