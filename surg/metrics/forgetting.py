"""Forgetting: how much of a class's first score has been lost since."""

import numpy as np
from numpy.typing import NDArray


def forgetting(scores: NDArray[np.float64]) -> NDArray[np.float64]:
    """Steps × classes, NaN where unscored → the first score of each class minus each later one.

    The baseline is the score just after the class was learned, not its best one, so a class that
    improves has negative forgetting. The result is NaN up to and at that first step.
    """
    scored = ~np.isnan(scores)
    first = scores[scored.argmax(0), np.arange(scores.shape[1])]
    return np.where(scored.cumsum(0) > 1, first - scores, np.nan)
