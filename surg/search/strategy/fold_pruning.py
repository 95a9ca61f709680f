"""Decides, with Optuna's `WilcoxonPruner`, whether a trial is worth its remaining folds."""

import warnings

import numpy as np
import optuna
from optuna.exceptions import ExperimentalWarning

from surg.execution.task import Outcome
from surg.metrics.counts import VideoCounts, ratio_score
from surg.search.space import Objective

# A trial that only ties with the leader is still of use to the ensemble, so few are stopped.
P_THRESHOLD = 0.05


def is_behind_leader(objective: Objective, so_far: Outcome, leader: Outcome) -> bool:
    """Return whether a trial's first folds are clearly worse than the leader on the same videos."""
    if not (so_far.counts and leader.counts and objective.metric.startswith("val/")):
        return False
    counts, leader_counts = VideoCounts.unpack(so_far.counts), VideoCounts.unpack(leader.counts)
    metric = objective.metric.removeprefix("val/")
    ratios, leader_ratios = counts.ratios(metric), leader_counts.ratios(metric)
    if ratios is None or leader_ratios is None or set(counts.videos) - set(leader_counts.videos):
        return False
    leader_ratios = leader_ratios[np.searchsorted(leader_counts.videos, counts.videos)]

    # The test ranks videos, and would overlook a large gain on a class that few of them show.
    pooled_gain = ratio_score(ratios.sum(0)) - ratio_score(leader_ratios.sum(0))
    if not objective.sign * pooled_gain < 0:
        return False
    gains = objective.sign * (ratio_score(ratios) - ratio_score(leader_ratios))  # by video
    return _wilcoxon_prunes(gains[np.isfinite(gains)].tolist())


def _wilcoxon_prunes(gains: list[float]) -> bool:
    with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
        pruner = optuna.pruners.WilcoxonPruner(p_threshold=P_THRESHOLD)
    study = optuna.create_study(direction="maximize", pruner=pruner)
    no_gains = dict.fromkeys(range(len(gains)), 0.0)
    study.add_trial(optuna.trial.create_trial(value=0.0, intermediate_values=no_gains))
    trial = study.ask()
    for video, gain in enumerate(gains):
        trial.report(gain, video)
    return trial.should_prune()
