"""Whether a setting beats the published one by more than luck: better, worse, or cannot tell.

Every score here is a mean of ratios whose terms add up over videos (see `surg.metrics.counts`).
A gain is split exactly into one share per video, and those shares are resampled:

    paired_verdict(winner[None], published[None])      # on videos that picked nothing
    cross_fitted_verdict(trials, published)            # on the videos that picked the winner
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from surg.metrics.counts import Ratios, ratio_score

Floats = NDArray[np.float64]
VerdictLabel = Literal["better", "worse", "cannot tell"]

CONFIDENCE = 0.95
# Four videos all favour one side by chance once in 16 times, which is more than 5%.
FEWEST_VIDEOS = 5
# Leaving out one video at a time would let a lucky trial be picked for nearly all of them, and
# "better" would be wrong about one time in ten. Halves would cost much power.
PARTS = 3
DEALS = 30
RESAMPLES = 4000


@dataclass(frozen=True, kw_only=True)
class Verdict:
    word: VerdictLabel  # what the interval says; `Judgement.word` also allows for the seeds
    gain: float  # the score minus the published setting's, in points
    low: float | None  # None with too few videos
    high: float | None
    videos: int  # those in which the objective's classes show
    runs: int  # seeds or folds


@dataclass(frozen=True)
class Reruns:
    """The best trials and the published setting again, each as runs × videos × ratios × 3."""

    trials: Mapping[int, Ratios]  # by place among the search's trials
    published: Ratios


def gain_by_video(trial: Ratios, published: Ratios) -> Floats:
    """… × videos: shares that add up to the difference of the two scores.

    A video's share changes sign if the two models swap results on it. So a class that shows in
    two videos gives two shares among zeros, and no interval takes it for more evidence than that.
    """
    pair = np.stack(np.broadcast_arrays(trial, published))
    above, below, support = np.moveaxis(pair, -1, 0)
    total = below.sum(-2, keepdims=True)
    scored = support.sum(-2, keepdims=True) > 0
    ratio = _divide(above.sum(-2, keepdims=True), total).mean(0)
    weight = _divide(scored, scored.sum(-1, keepdims=True))
    moved = above[0] - above[1] - ratio * (below[0] - below[1])
    shares = (weight.mean(0) * _divide(moved, total.mean(0))).sum(-1)
    # A class that only one model predicts changes what the mean is over; its videos bear that.
    reweighted = ((weight[0] - weight[1]) * ratio).sum(-1)
    cause = (support.sum(0) * (scored[0] != scored[1])).sum(-1)
    gains: Floats = 100 * (shares + reweighted * _divide(cause, cause.sum(-1, keepdims=True)))
    return gains


def paired_verdict(trial: Ratios, published: Ratios, sign: int = 1) -> Verdict:
    """Both are runs × videos × ratios × 3, on videos that had no part in choosing `trial`.

    `sign` is -1 where a lower score is better.
    """
    shares = gain_by_video(trial, published)[None]
    return _judge(shares, _showing(published) | _showing(trial), sign)


def cross_fitted_verdict(
    trials: Ratios, published: Ratios, sign: int = 1, reruns: Reruns | None = None
) -> Verdict:
    """The gain of picking the best of `trials` (trials × videos × ratios × 3).

    The videos are dealt into three parts, many times over. Two parts pick a winner, which is
    scored on the third, so no video vouches for a trial that it helped to pick. With `reruns`,
    they pick as the sweep did: a short list from the search, then the best mean of the reruns.
    """
    showing = in_search = _showing(trials) | _showing(published)
    by_video = np.ascontiguousarray(np.moveaxis(trials, 1, 0))

    @cache
    def searched(place: int) -> Floats:
        return gain_by_video(trials[place], published)[None]

    again: dict[int, Floats] = {}
    drift = np.zeros((1, len(showing)))
    if reruns:
        showing = _showing(np.stack([reruns.published, *reruns.trials.values()]))
        again = {at: gain_by_video(runs, reruns.published) for at, runs in reruns.trials.items()}
        # Some parts pick a trial that was not rerun. It is taken to lose what the others lost.
        drift = np.mean([shares - searched(place) for place, shares in again.items()], 0)

    def shares_of(place: int) -> Floats:
        return again[place] if place in again else searched(place) + drift

    def pick(videos: NDArray[np.bool_]) -> int:
        scores = sign * ratio_score(np.tensordot(videos.astype(float), by_video, 1))
        short_list = np.argsort(-scores, kind="stable")[: len(again) or 1].tolist()
        return int(max(short_list, key=lambda place: sign * shares_of(place)[:, videos].sum()))

    shares = np.zeros((DEALS, *drift.shape))
    for held_out, parts in zip(shares, _deals(showing, in_search), strict=True):
        for part in range(PARTS):
            held_out[:, parts == part] = shares_of(pick(parts != part))[:, parts == part]
    return _judge(shares, showing, sign)


def _deals(showing: NDArray[np.bool_], in_search: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Deals × videos: each video's part. Those that show the objective's classes spread evenly."""
    luck = np.random.default_rng(0).random((DEALS, len(showing)))
    return np.asarray((luck + showing + 2 * in_search).argsort(1).argsort(1) % PARTS)


def _judge(shares: Floats, showing: NDArray[np.bool_], sign: int) -> Verdict:
    """`shares` is deals × runs × videos. The same counts always give the same verdict."""
    from scipy.special import stdtrit

    gains = shares.mean(1).sum(1)
    gain, videos, runs = float(gains.mean()), int(showing.sum()), shares.shape[1]
    if videos < FEWEST_VIDEOS:
        return Verdict(word="cannot tell", gain=gain, low=None, high=None, videos=videos, runs=runs)
    rng = np.random.default_rng(0)
    # Where the deals disagree, the pick is unsteady, and that is uncertainty too.
    of_videos = _resampled_variance(shares.mean(1), rng) + gains.var()
    of_runs = _resampled_variance(shares.sum(2) / runs, rng) if runs > 1 else 0.0
    # Percentiles of so few videos would be too narrow. Student's t, with Welch's degrees of
    # freedom, allows for how little they and the seeds say about their own spread.
    variance, margin = of_videos + of_runs, 0.0
    if variance > 0:
        freedom = variance**2 / (of_videos**2 / (videos - 1) + of_runs**2 / max(runs - 1, 1))
        margin = float(stdtrit(freedom, (1 + CONFIDENCE) / 2) * np.sqrt(variance))
    word: VerdictLabel = (
        "cannot tell" if abs(gain) <= margin else "better" if sign * gain > 0 else "worse"
    )
    low, high = gain - margin, gain + margin
    return Verdict(word=word, gain=gain, low=low, high=high, videos=videos, runs=runs)


def _resampled_variance(parts: Floats, rng: np.random.Generator) -> float:
    """Of a row's sum, when its parts are drawn with replacement; averaged over the rows."""
    count = parts.shape[1]
    drawn = rng.multinomial(count, np.full(count, 1 / count), RESAMPLES)
    return float((drawn @ parts.T).var(0).mean() * count / (count - 1))


def _showing(ratios: Ratios) -> NDArray[np.bool_]:
    """By video: whether the objective's classes show in it."""
    return np.asarray((ratios[..., 2] > 0).any(-1).reshape(-1, ratios.shape[-3]).any(0))


def _divide(above: NDArray[np.generic], below: NDArray[np.generic]) -> Floats:
    """Zero where `below` is."""
    quotient: Floats = np.where(below != 0, np.divide(above, np.where(below != 0, below, 1)), 0)
    return quotient
