"""Computes pruning thresholds as percentiles of earlier trainings' scores, as Optuna's pruners do.

A pruned training counts at the points that it reached. If only complete ones counted, the
thresholds would rise until no training passed.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable

import numpy as np

from surg.engine.dotted_keys import Values
from surg.engine.pruner import Threshold
from surg.search.definition import Definition
from surg.search.trial import Trial

MAX_SCORES = 100  # the latest ones, for each stage and point


class PruningThresholds:
    def __init__(self, definition: Definition, earlier: Iterable[Trial]) -> None:
        self._definition = definition
        self._settings = definition.space.pruning
        # Any other stage is shared by all trials, so there is nothing to compare it with.
        self._stages = sorted({stage for stages in definition.reach.values() for stage in stages})
        listed = definition.space.listed_configurations
        self._never_pruned = {definition.configuration_id(params) for params in listed}
        # By stage, and share of its training.
        self._scores: dict[tuple[str, float], deque[float]] = defaultdict(
            lambda: deque(maxlen=MAX_SCORES)
        )
        self._longest_seconds: dict[str, float] = {}  # by stage
        for trial in earlier:
            self.tell(trial)

    def tell(self, trial: Trial) -> None:
        """Add a trial's intermediate scores and its stages' durations."""
        for stage, checks in trial.outcome.checks.items():
            for share, score in checks:
                self._scores[stage, share].append(score)
        for stage, seconds in trial.outcome.stage_seconds.items():
            self._longest_seconds[stage] = max(seconds, self._longest_seconds.get(stage, 0))

    def for_trial(self, params: Values) -> dict[str, list[Threshold]]:
        """Return a trial's thresholds, by stage.

        The baseline and listed configurations are validated at the same points, but never pruned.
        """
        settings = self._settings
        if settings is None:
            return {}
        can_be_pruned = self._definition.configuration_id(params) not in self._never_pruned

        def lowest_allowed(scores: deque[float]) -> float | None:
            if not can_be_pruned or len(scores) < settings.after_trials:
                return None
            return float(np.percentile(scores, settings.percentile))

        return {
            stage: [
                (share, lowest_allowed(self._scores[stage, share])) for share in settings.checks
            ]
            for stage in self._stages
            if self._longest_seconds.get(stage, math.inf) >= settings.least_seconds
        }
