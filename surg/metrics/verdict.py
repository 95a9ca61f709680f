"""Tests whether a trial beats the baseline by more than chance: better, worse, or cannot tell.

Every score here is a mean of ratios whose terms add up over videos (see `surg.metrics.counts`).
A gain is split exactly into one contribution per video, and those are bootstrapped:

    paired_verdict(winner[None], baseline[None])      # on videos that did not select the winner
    cross_fitted_verdict(trials, baseline)            # on the videos that select it
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from surg.metrics.counts import Ratios, ratio_score

Floats = NDArray[np.float64]
VerdictLabel = Literal["better", "worse", "cannot tell"]

CONFIDENCE = 0.95
# Four videos all favour one side by chance once in 16 times, which is more than 5%.
MIN_VIDEOS = 5
# With leave-one-out, a lucky trial would be selected for nearly every video, and "better" would be
# wrong about one time in ten. Two folds would cost much power.
FOLDS = 3
REPEATS = 30  # random splits into folds
BOOTSTRAP_SAMPLES = 4000


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """A gain over the baseline, with its confidence interval."""

    word: VerdictLabel  # from the interval alone; `Comparison` also checks for a lucky seed
    gain: float  # the trial's score minus the baseline's, in points
    low: float | None  # None with too few videos
    high: float | None
    videos: int  # how many contain the objective's classes
    runs: int  # how many seeds or folds


@dataclass(frozen=True)
class Reruns:
    """Repeated runs of the best trials and of the baseline, each runs × videos × ratios × 3."""

    trials: Mapping[int, Ratios]  # by index among the search's trials
    baseline: Ratios


def gain_by_video(trial: Ratios, baseline: Ratios) -> Floats:
    """Split the difference of two scores into one contribution per video, as … × videos.

    A video's contribution changes sign if the two models swap results on it. So a class that occurs
    in two videos gives two contributions among zeros, and counts as no more evidence than that.
    """
    pair = np.stack(np.broadcast_arrays(trial, baseline))
    numerator, denominator, support = np.moveaxis(pair, -1, 0)  # each 2 × … × videos × ratios
    total = denominator.sum(-2, keepdims=True)
    scored = support.sum(-2, keepdims=True) > 0
    mean_ratio = _divide_or_zero(numerator.sum(-2, keepdims=True), total).mean(0)
    weight = _divide_or_zero(scored, scored.sum(-1, keepdims=True))  # of each ratio in its score

    change = numerator[0] - numerator[1] - mean_ratio * (denominator[0] - denominator[1])
    ratio_gains = (weight.mean(0) * _divide_or_zero(change, total.mean(0))).sum(-1)

    # A class that only one model predicts changes which ratios are averaged. That part of the gain
    # goes to the videos in which the class has support.
    reweighting_gain = ((weight[0] - weight[1]) * mean_ratio).sum(-1)
    one_sided_support = (support.sum(0) * (scored[0] != scored[1])).sum(-1)
    video_share = _divide_or_zero(one_sided_support, one_sided_support.sum(-1, keepdims=True))
    gains: Floats = 100 * (ratio_gains + reweighting_gain * video_share)
    return gains


def paired_verdict(trial: Ratios, baseline: Ratios, sign: int = 1) -> Verdict:
    """Compare one trial with the baseline, on videos that were not used to select it.

    Both are runs × videos × ratios × 3. `sign` is -1 where a lower score is better.
    """
    gains = gain_by_video(trial, baseline)[None]
    has_support = _has_support(baseline) | _has_support(trial)
    return _verdict_from_gains(gains, has_support, sign)


def cross_fitted_verdict(
    trials: Ratios, baseline: Ratios, sign: int = 1, reruns: Reruns | None = None
) -> Verdict:
    """Estimate the gain from selecting the best of `trials` (trials × videos × ratios × 3).

    The videos are split into three folds, many times over. Two folds select a winner, which is
    scored on the third, so no video scores a trial that it helped to select. With `reruns`, they
    select as the sweep did: a shortlist from the search, then the best mean of the reruns.
    """
    has_support = in_search = _has_support(trials) | _has_support(baseline)
    trials_by_video = np.ascontiguousarray(np.moveaxis(trials, 1, 0))  # videos × trials × …

    @cache
    def search_gains(index: int) -> Floats:
        return gain_by_video(trials[index], baseline)[None]

    rerun_gains: dict[int, Floats] = {}
    rerun_shift = np.zeros((1, len(has_support)))  # runs × videos, like every trial's gains
    if reruns:
        has_support = _has_support(np.stack([reruns.baseline, *reruns.trials.values()]))
        for index, runs in reruns.trials.items():
            rerun_gains[index] = gain_by_video(runs, reruns.baseline)
        # Some folds select a trial that was not rerun. Assume that it would lose what the rest did.
        shifts = [gains - search_gains(index) for index, gains in rerun_gains.items()]
        rerun_shift = np.mean(shifts, 0)

    def gains_of(index: int) -> Floats:
        return rerun_gains[index] if index in rerun_gains else search_gains(index) + rerun_shift

    def select_winner(videos: NDArray[np.bool_]) -> int:
        summed = np.tensordot(videos.astype(float), trials_by_video, 1)
        ranking = np.argsort(-sign * ratio_score(summed), kind="stable")
        shortlist = ranking[: len(rerun_gains) or 1].tolist()
        return int(max(shortlist, key=lambda index: sign * gains_of(index)[:, videos].sum()))

    held_out_gains = np.zeros((REPEATS, *rerun_shift.shape))
    for repeat, folds in enumerate(_assign_folds(has_support, in_search)):
        for fold in range(FOLDS):
            held_out = folds == fold
            winner = select_winner(~held_out)
            held_out_gains[repeat][:, held_out] = gains_of(winner)[:, held_out]
    return _verdict_from_gains(held_out_gains, has_support, sign)


def _assign_folds(
    has_support: NDArray[np.bool_], in_search: NDArray[np.bool_]
) -> NDArray[np.int64]:
    """Return each video's fold, as repeats × videos, stratified by both flags."""
    noise = np.random.default_rng(0).random((REPEATS, len(has_support)))
    sort_keys = noise + has_support + 2 * in_search
    ranks = sort_keys.argsort(1).argsort(1)
    return np.asarray(ranks % FOLDS)


def _verdict_from_gains(gains: Floats, has_support: NDArray[np.bool_], sign: int) -> Verdict:
    """Put a confidence interval around the total of `gains` (repeats × runs × videos).

    The bootstrap's seed is fixed, so the same counts always give the same verdict.
    """
    from scipy.special import stdtrit

    video_gains = gains.mean(1)  # repeats × videos
    repeat_gains = video_gains.sum(1)
    gain = float(repeat_gains.mean())
    videos = int(has_support.sum())
    runs = gains.shape[1]
    if videos < MIN_VIDEOS:
        return Verdict(word="cannot tell", gain=gain, low=None, high=None, videos=videos, runs=runs)

    rng = np.random.default_rng(0)
    # If the repeats disagree, the selection is unstable, which adds to the uncertainty.
    video_variance = _bootstrap_variance(video_gains, rng) + repeat_gains.var()
    run_variance = _bootstrap_variance(gains.sum(2) / runs, rng) if runs > 1 else 0.0
    variance = video_variance + run_variance
    margin = 0.0
    if variance > 0:
        # Bootstrap percentiles of so few videos would be too narrow. Student's t, with Welch's
        # degrees of freedom, allows for the error in the two variances themselves.
        video_term = video_variance**2 / (videos - 1)
        run_term = run_variance**2 / max(runs - 1, 1)
        degrees_of_freedom = variance**2 / (video_term + run_term)
        margin = float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE) / 2) * np.sqrt(variance))

    label: VerdictLabel
    if abs(gain) <= margin:
        label = "cannot tell"
    elif sign * gain > 0:
        label = "better"
    else:
        label = "worse"
    return Verdict(
        word=label, gain=gain, low=gain - margin, high=gain + margin, videos=videos, runs=runs
    )


def _bootstrap_variance(rows: Floats, rng: np.random.Generator) -> float:
    """Return the bootstrap variance of a row's sum, averaged over the rows."""
    count = rows.shape[1]
    times_drawn = rng.multinomial(count, np.full(count, 1 / count), BOOTSTRAP_SAMPLES)
    sums = times_drawn @ rows.T  # bootstrap samples × rows
    return float(sums.var(0).mean() * count / (count - 1))


def _has_support(ratios: Ratios) -> NDArray[np.bool_]:
    """Return, for each video, whether any of the objective's classes occurs in it."""
    video_count = ratios.shape[-3]
    supported = (ratios[..., 2] > 0).any(-1)  # … × videos
    return np.asarray(supported.reshape(-1, video_count).any(0))


def _divide_or_zero(numerator: NDArray[Any], denominator: NDArray[Any]) -> Floats:
    nonzero = denominator != 0
    quotient: Floats = np.where(nonzero, np.divide(numerator, np.where(nonzero, denominator, 1)), 0)
    return quotient
