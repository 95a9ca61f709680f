"""The bars below which a training stops: percentiles of earlier ones, as in Optuna's pruners.

Pruned trainings count at the points that they reached. If only complete ones did, the bars would
rise until nothing got through.
"""

from collections import defaultdict, deque
from collections.abc import Iterable

import numpy as np

from surg.engine.dotted_keys import Values
from surg.search.definition import Definition
from surg.search.trial import Trial

SCORES_KEPT = 100

Bars = dict[str, list[tuple[float, float | None]]]  # as `Task.bars`


class PruningThresholds:
    def __init__(self, definition: Definition, earlier: Iterable[Trial]) -> None:
        space = definition.space
        self._definition, self._settings = definition, space.pruning
        # A stage that no searched key reaches is every trial's, and there is none to compare with.
        self._stages = sorted({stage for stages in definition.reach.values() for stage in stages})
        self._asked_for = {definition.identity(c) for c in (space.baseline, *space.configurations)}
        self._scores: dict[tuple[str, float], deque[float]] = defaultdict(
            lambda: deque(maxlen=SCORES_KEPT)
        )
        self._longest: dict[str, float] = {}
        for trial in earlier:
            self.learn(trial)

    def learn(self, trial: Trial) -> None:
        for stage, checks in trial.outcome.checks.items():
            for share, score in checks:
                self._scores[stage, share].append(score)
        for stage, seconds in trial.outcome.stage_seconds.items():
            self._longest[stage] = max(seconds, self._longest.get(stage, 0))

    def bars(self, params: Values) -> Bars:
        """The baseline and listed configurations are measured, but never stopped."""
        if (settings := self._settings) is None:
            return {}
        spared = self._definition.identity(params) in self._asked_for

        def bar(scores: deque[float]) -> float | None:
            if spared or len(scores) < settings.after_trials:
                return None
            return float(np.percentile(scores, settings.percentile))

        return {
            stage: [(share, bar(self._scores[stage, share])) for share in settings.checks]
            for stage in self._stages
            if self._longest.get(stage, np.inf) >= settings.least_seconds
        }
