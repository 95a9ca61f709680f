"""Which configuration to try next.

The sampler works on a study of its own, in memory, rebuilt from the record. Proposals that would
repeat a trial are dropped there, and never become trials of the sweep.
"""

from collections import deque
from collections.abc import Iterable, Iterator

import optuna
from optuna.trial import TrialState

from surg.digests import derive_seed
from surg.pipeline.keys import Values
from surg.search.definition import Definition
from surg.search.record import Trial
from surg.search.space import canonical

TRIES_FOR_A_NEW_SAMPLE = 8


class Proposer:
    def __init__(self, definition: Definition, earlier: Iterable[Trial]) -> None:
        self._space, self._fixed = definition.space, definition.values
        self._distributions = {key: p.distribution() for key, p in self._space.params.items()}
        trials = list(earlier)
        # A continued sweep must not draw the first run's random numbers again.
        seed = derive_seed(self._fixed["seed"], "search", len(trials)) % 2**32
        self._random = optuna.samplers.RandomSampler(seed)
        self._sampler = (
            optuna.samplers.TPESampler(seed=seed) if self._space.sampler == "tpe" else self._random
        )
        self._study = optuna.create_study(direction=self._space.objective.direction)
        self._listed = deque([self._space.baseline, *self._space.configurations])
        self._grid: Iterator[Values] = iter(())
        if self._space.params and self._space.is_finite():
            self._grid = self._space.combinations(self._fixed)
        self._seen = {self._identity(trial.params) for trial in trials}
        self._asked: dict[str, optuna.Trial] = {}
        for trial in trials:
            self.learn(trial)

    def propose(self) -> Values | None:
        """A configuration that no trial has had; None once there is none."""
        for params in self._candidates():
            if (identity := self._identity(params)) not in self._seen:
                self._seen.add(identity)
                return params
        return None

    def learn(self, trial: Trial) -> None:
        if not trial.is_over:
            return
        if asked := self._asked.pop(self._identity(trial.params), None):
            self._study.tell(asked, trial.value, TrialState[trial.state])
        elif trial.state == "COMPLETE":
            inside = {
                key: parameter.encode(trial.params[key])
                for key, parameter in self._space.params.items()
                if key in trial.params and parameter.contains(trial.params[key])
            }
            distributions = {key: self._distributions[key] for key in inside}
            self._study.add_trial(
                optuna.trial.create_trial(
                    params=inside, distributions=distributions, value=trial.value
                )
            )

    def _identity(self, params: Values) -> str:
        """What differs from the recipe, so that a value is the same whether stated or implied."""
        changed = {
            key: value for key, value in params.items() if self._fixed.get(key, ...) != value
        }
        return canonical(changed)

    def _candidates(self) -> Iterator[Values]:
        while self._listed:
            yield self._listed.popleft()
        if self._space.params and self._space.sampler != "grid":
            for sampler in [self._sampler, self._random]:
                yield from (self._sample(sampler) for _ in range(TRIES_FOR_A_NEW_SAMPLE))
        for params in self._grid:  # noqa: UP028 (`yield from` would close the grid with the caller)
            yield params

    def _sample(self, sampler: optuna.samplers.BaseSampler) -> Values:
        self._study.sampler = sampler
        trial, params = self._study.ask(), Values()
        for key, parameter in self._space.params.items():
            if parameter.applies(self._fixed | params):
                params[key] = parameter.decode(_suggest(trial, key, self._distributions[key]))
        if (identity := self._identity(params)) in self._seen:
            self._study.tell(trial, state=TrialState.FAIL)
        else:
            self._asked[identity] = trial
        return params


def _suggest(
    trial: optuna.Trial, key: str, within: optuna.distributions.BaseDistribution
) -> object:
    if isinstance(within, optuna.distributions.CategoricalDistribution):
        return trial.suggest_categorical(key, within.choices)
    if isinstance(within, optuna.distributions.IntDistribution):
        return trial.suggest_int(key, within.low, within.high, step=within.step, log=within.log)
    assert isinstance(within, optuna.distributions.FloatDistribution)
    return trial.suggest_float(key, within.low, within.high, step=within.step, log=within.log)
