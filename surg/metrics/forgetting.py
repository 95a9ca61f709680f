"""Forgetting: how much of its first score a class loses in later steps."""

import numpy as np
from numpy.typing import NDArray


def forgetting(scores: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each class's first score minus its score at each later step.

    `scores` is steps × classes, with NaN where a class has no score. The result has the same
    shape, and is NaN up to and including the step of a class's first score.

    The reference is the score just after the class was learned, not its best one, so a class that
    improves has negative forgetting.
    """
    scored = ~np.isnan(scores)
    first_steps = scored.argmax(0)
    first_scores = scores[first_steps, np.arange(scores.shape[1])]
    after_first = scored.cumsum(0) > 1
    return np.where(after_first, first_scores - scores, np.nan)
