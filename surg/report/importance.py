"""Which parameters move the score: permutation importance in a forest fitted to their ranks."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from surg.report.contents import TrialTable
from surg.report.wording import exact, is_number

FEWEST_TRIALS = 10
TREES = 48
SHUFFLES = 4


@dataclass(frozen=True)
class Importance:
    shares: dict[str, float]  # they add up to 1; the largest comes first
    explained: float  # R² on trials that a tree did not see


def parameter_importance(trials: TrialTable) -> Importance | None:
    """None if there are too few trials, or nothing varies."""
    rows = trials.ranked
    scores = np.array([row.metrics[trials.metric] for row in rows])
    keys = [
        key
        for key in trials.keys
        if len({exact(row.params[key]) for row in rows if key in row.params}) > 1
    ]
    if len(rows) < FEWEST_TRIALS or not keys or not np.ptp(scores):
        return None
    from scipy.stats import rankdata
    from sklearn.ensemble import RandomForestRegressor
    from sklearn.inspection import permutation_importance

    rng, ranks = np.random.default_rng(0), rankdata(scores)  # or one collapse would decide all
    features = np.stack([_feature(trials, key, rng) for key in keys], 1)
    forest = RandomForestRegressor(TREES, min_samples_leaf=2, oob_score=True, random_state=0)
    forest.fit(features, ranks)
    found = permutation_importance(forest, features, ranks, n_repeats=SHUFFLES, random_state=0)
    losses = found.importances_mean.clip(0)
    if not losses.any():
        return None
    shares = {keys[at]: float(losses[at] / losses.sum()) for at in np.argsort(-losses)}
    return Importance(shares, max(float(forest.oob_score_), 0.0))


def _feature(trials: TrialTable, key: str, rng: np.random.Generator) -> NDArray[np.float64]:
    present = np.array([key in row.params for row in trials.ranked])
    values = [row.params[key] for row in trials.ranked if key in row.params]
    if not all(map(is_number, values)):
        values = np.unique([exact(value) for value in values], return_inverse=True)[1].tolist()
    # Where a conditional key is off it gets a random value, so that it takes no credit for the
    # choice that switched it off.
    feature = rng.choice(np.array(values, float), len(present))
    feature[present] = values
    return np.asarray(feature)
