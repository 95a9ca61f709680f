"""Splits the difference of two scores into one contribution per video.

Every score here is a mean of ratios whose terms add up over videos (see `surg.metrics.counts`).
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from surg.metrics.counts import Ratios

Floats = NDArray[np.float64]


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


def weight_by_video(trial: Ratios, baseline: Ratios) -> Floats:
    """Return how much each video counts in the score, as … × videos. The weights sum to 1.

    If every ratio gains the same on every video, a video contributes that gain times its share.
    """
    pair = np.stack(np.broadcast_arrays(trial, baseline))
    _, denominator, support = np.moveaxis(pair, -1, 0)  # each 2 × … × videos × ratios
    scored = support.sum(-2, keepdims=True) > 0
    ratio_weight = _divide_or_zero(scored, scored.sum(-1, keepdims=True)).mean(0)
    size = denominator.sum(0)
    share_of_ratio = _divide_or_zero(size, size.sum(-2, keepdims=True))
    weights: Floats = (ratio_weight * share_of_ratio).sum(-1)
    return weights


def count_scored_videos(*runs: Ratios) -> int:
    """Return how many videos show one of the objective's classes, in any of the runs."""
    support = np.stack(np.broadcast_arrays(*runs))[..., 2]  # … × videos × ratios
    video_count = support.shape[-2]
    is_scored = (support > 0).any(-1).reshape(-1, video_count).any(0)
    return int(is_scored.sum())


def _divide_or_zero(numerator: NDArray[Any], denominator: NDArray[Any]) -> Floats:
    nonzero = denominator != 0
    quotient: Floats = np.where(nonzero, np.divide(numerator, np.where(nonzero, denominator, 1)), 0)
    return quotient
