"""Tests whether a trial beats the baseline by more than chance: better, worse, or cannot tell.

    paired_verdict(trial[None], baseline[None])                   # on videos that did not select it
    paired_verdict(trial[None], baseline[None], candidates=100)   # the best of 100 on these videos

The interval is that of a sign-flip test over videos, widened for the luck of selection. Holding out
videos afterwards cannot remove that luck, since an adaptive sampler has seen them all.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from surg.metrics.counts import Ratios
from surg.metrics.selection_bias import expected_maximum, max_t_quantile
from surg.metrics.sign_flip import sign_flip_interval
from surg.metrics.video_gains import Floats, count_scored_videos, gain_by_video, weight_by_video

VerdictLabel = Literal["better", "worse", "cannot tell"]

CONFIDENCE = 0.95
TAIL = (1 - CONFIDENCE) / 2
# Four videos all favour one side by chance once in 16 times, which is more than 5%.
MIN_VIDEOS = 5
# The luck of training is estimated from this many of the best trials. Poor ones vary more.
POOLED_TRIALS = 5
DECIMALS = 6  # of a bound, so that a rounding error cannot exclude zero


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """A gain over the baseline, with its confidence interval."""

    word: VerdictLabel  # from the interval alone; `Comparison` also checks for a lucky seed
    gain: float  # the trial's score minus the baseline's and the luck of selection, in points
    low: float | None  # None with too few videos
    high: float | None
    videos: int  # how many contain the objective's classes
    runs: int  # how many seeds or folds


@dataclass(frozen=True)
class _Uncertainty:
    """How far a scored gain may be from the true one, in points."""

    overstated: float  # the margin on the side to which selection pushes the score
    understated: float
    luck: float  # what selection adds on average, if all trials are equal


def paired_verdict(
    trial: Ratios, baseline: Ratios, sign: int = 1, *, candidates: int = 1, shortlist: int = 1
) -> Verdict:
    """Compare a trial with the baseline. Both are runs × videos × ratios × 3.

    Args:
        sign: -1 where a lower score is better.
        candidates: Among how many trials these videos selected it; see `count_candidates`.
        shortlist: The number of trials among which these runs selected it.
    """
    gains = sign * gain_by_video(trial, baseline)  # runs × videos
    runs = len(gains)
    videos = count_scored_videos(trial, baseline)
    scored_gain = float(gains.sum() / runs)
    if videos < MIN_VIDEOS:
        return _build_verdict(scored_gain, None, sign, videos, runs)

    weights = weight_by_video(trial, baseline).mean(0)
    error_below, error_above = _video_errors(gains.mean(0), weights, videos)
    run_error = float(gains.sum(1).std(ddof=1) / math.sqrt(runs)) if runs > 1 else 0.0

    def margin(video_error: float, video_choices: int, run_choices: int) -> float:
        variance = video_error**2 + run_error**2
        if variance == 0:
            return 0.0
        video_term = (video_error**2 / variance) ** 2 / (videos - 1)
        run_term = (run_error**2 / variance) ** 2 / max(runs - 1, 1)
        degrees_of_freedom = 1 / (video_term + run_term)  # Welch's
        return math.hypot(
            _margin(video_error, video_choices, degrees_of_freedom),
            _margin(run_error, run_choices, degrees_of_freedom),
        )

    video_luck = expected_maximum(candidates) * (error_below + error_above) / 2
    run_luck = expected_maximum(shortlist) * run_error
    uncertainty = _Uncertainty(
        overstated=margin(error_below, candidates, shortlist),
        understated=margin(error_above, 1, 1),
        luck=math.hypot(video_luck, run_luck),
    )
    return _build_verdict(scored_gain, uncertainty, sign, videos, runs)


def cross_validated_verdict(
    trials: Ratios, baseline: Ratios, folds: NDArray[np.int64], sign: int = 1, *, candidates: int
) -> Verdict:
    """Compare a cross-validated trial with a baseline that was trained separately.

    A lucky training run helps on every video of its fold. So the gain must also stand out against
    its spread over the folds, and the interval is the wider of the two.

    Args:
        trials: Out-of-fold ratios, as trials × videos × ratios × 3, best first. The first is
            compared, and the next ones help to estimate the spread over the folds.
        baseline: Its out-of-fold ratios, as videos × ratios × 3.
        folds: The fold in which each video was held out.
        sign: -1 where a lower score is better.
        candidates: Among how many trials these videos selected the first.
    """
    trials = trials[:POOLED_TRIALS]
    gains = sign * gain_by_video(trials, baseline)  # trials × videos
    weights = weight_by_video(trials, baseline)
    videos = count_scored_videos(trials[0], baseline)
    scored_gain = float(gains[0].sum())
    scored_folds = np.unique(folds[(weights > 0).all(0)])
    runs = len(scored_folds)
    if videos < MIN_VIDEOS or runs == 1:
        return paired_verdict(trials[:1], baseline[None], sign, candidates=candidates)

    error_below, error_above = _video_errors(gains[0], weights[0], videos)
    fold_error, fold_freedom = _fold_error(gains, weights, folds[:, None] == scored_folds)

    def margin(video_error: float, choices: int) -> float:
        video_margin = _margin(video_error, choices, videos - 1)
        return max(video_margin, _margin(fold_error, choices, fold_freedom))

    uncertainty = _Uncertainty(
        overstated=margin(error_below, candidates),
        understated=margin(error_above, 1),
        luck=expected_maximum(candidates) * max((error_below + error_above) / 2, fold_error),
    )
    return _build_verdict(scored_gain, uncertainty, sign, videos, runs)


def _video_errors(gains: Floats, weights: Floats, videos: int) -> tuple[float, float]:
    """Return the standard errors that give a t interval the sign-flip test's two bounds."""
    low, high, tail = sign_flip_interval(gains, weights, TAIL)
    mean = float(gains.sum() / weights.sum())
    quantile = max_t_quantile(1 - tail, 1, videos - 1)
    return max(mean - low, 0) / quantile, max(high - mean, 0) / quantile


def _fold_error(gains: Floats, weights: Floats, in_fold: NDArray[np.bool_]) -> tuple[float, float]:
    """Return a gain's standard error over folds, pooled over trials, and its degrees of freedom.

    `gains` and `weights` are trials × videos, and `in_fold` is videos × folds.
    """
    residuals = gains - weights * gains.sum(1, keepdims=True)
    # A fold pulls the mean towards itself by its weight, which shrinks its residual.
    variances = ((residuals @ in_fold) ** 2 / (1 - weights @ in_fold)).sum(1)

    # Trials that deviate alike on every video tell no more than one does (Satterthwaite).
    products = residuals @ residuals.T  # trials × trials
    squares = (products**2).sum()
    independent_trials = np.trace(products) ** 2 / squares if squares > 0 else 1
    fold_count = in_fold.shape[1]
    return math.sqrt(variances.mean()), float(independent_trials * (fold_count - 1))


def _margin(standard_error: float, choices: int, degrees_of_freedom: float) -> float:
    """Return the distance to a bound, for the best of `choices` trials."""
    return standard_error * max_t_quantile(1 - TAIL, choices, degrees_of_freedom)


def _build_verdict(
    scored_gain: float, uncertainty: _Uncertainty | None, sign: int, videos: int, runs: int
) -> Verdict:
    """Return the verdict on a gain for which higher is better, in the metric's own direction."""
    if uncertainty is None:
        gain = sign * scored_gain
        return Verdict(word="cannot tell", gain=gain, low=None, high=None, videos=videos, runs=runs)

    # A gain far beyond the reach of luck was selected mostly on merit, so it loses less.
    luck = uncertainty.luck
    bias = luck if abs(scored_gain) <= luck else luck**2 / abs(scored_gain)
    least = scored_gain - uncertainty.overstated
    most = scored_gain + uncertainty.understated
    estimate = max(scored_gain - bias, least)
    # Adding zero turns -0.0 into 0.0.
    low, gain, high = sorted(
        round(sign * value, DECIMALS) + 0.0 for value in (least, estimate, most)
    )

    word: VerdictLabel
    if low <= 0 <= high:
        word = "cannot tell"
    elif sign * gain > 0:
        word = "better"
    else:
        word = "worse"
    return Verdict(word=word, gain=gain, low=low, high=high, videos=videos, runs=runs)
