"""Computes pruning thresholds as percentiles of earlier trainings' scores, as Optuna's pruners do.

A pruned training counts at the points that it reached. If only complete ones counted, the
thresholds would rise until no training passed.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable

import numpy as np

from surg.engine.dotted_keys import Values
from surg.execution.task import Validation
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

    def validation_points(self) -> dict[str, list[float]]:
        """Return, by stage, the shares of its training after which a new trial validates."""
        settings = self._settings
        if settings is None:
            return {}
        return {
            stage: list(settings.checks)
            for stage in self._stages
            if self._longest_seconds.get(stage, math.inf) >= settings.least_seconds
        }

    def is_behind(self, params: Values, validation: Validation) -> bool:
        """Return whether a score is below its threshold. No listed configuration's ever is."""
        settings = self._settings
        if settings is None or self._definition.configuration_id(params) in self._never_pruned:
            return False
        scores = self._scores[validation.stage, validation.share]
        if len(scores) < settings.after_trials:
            return False
        return validation.score < float(np.percentile(scores, settings.percentile))
