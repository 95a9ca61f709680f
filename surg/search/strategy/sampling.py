"""An Optuna sampler, on a study of its own that is kept in memory and never grows past a bound.

Samples that would repeat a trial are dropped here, and never become trials of the sweep.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import optuna
from optuna import distributions, samplers
from optuna.trial import TrialState

from surg.engine.dotted_keys import Values
from surg.search.space import Parameter, canonical

GUIDED = {"tpe": samplers.TPESampler, "gp": samplers.GPSampler}
TRIES_FOR_A_NEW_SAMPLE = 8
# A sampler's time grows with its study. A full one is cut down to the best and the latest trials.
MOST_READ, BEST_KEPT, LATEST_KEPT = 192, 32, 96


class Observation(NamedTuple):
    params: Values
    scores: Sequence[float] | None  # higher is better; None, for pruned or failed, is the worst


class Sampler:
    def __init__(
        self,
        kind: str,
        params: Mapping[str, Parameter],
        seed: int,
        *,
        objectives: int = 1,
        random_starts: int = 10,
    ) -> None:
        self._kind, self._params, self._objectives = kind, params, objectives
        self._random_starts, self._seeds = random_starts, np.random.default_rng(seed)
        self._distributions = {key: each.distribution() for key, each in params.items()}
        self.read([])

    def read(self, observations: Iterable[Observation]) -> None:
        """Forget all else."""
        # Samplers remember the study that they saw, so a new study needs new ones.
        seed = int(self._seeds.integers(2**32))
        self._samplers: list[samplers.BaseSampler] = [samplers.RandomSampler(seed)]
        if guided := GUIDED.get(self._kind):
            self._samplers.insert(0, guided(seed=seed, n_startup_trials=self._random_starts))
        self._study = optuna.create_study(
            sampler=self._samplers[0], directions=["maximize"] * self._objectives
        )
        self._asked: dict[str, optuna.Trial] = {}
        self._observed: list[Observation] = []
        self._dropped = 0
        for observation in observations:
            self.learn(observation)

    def learn(self, observation: Observation) -> None:
        params, scores = observation
        state = TrialState.COMPLETE if scores else TrialState.PRUNED
        if asked := self._asked.pop(canonical(params), None):
            self._study.tell(asked, scores, state)
        else:
            inside = {
                key: parameter.encode(params[key])
                for key, parameter in self._params.items()
                if key in params and parameter.contains(params[key])
            }
            within = {key: self._distributions[key] for key in inside}
            self._study.add_trial(
                optuna.trial.create_trial(
                    state=state, values=scores, params=inside, distributions=within
                )
            )
        self._observed.append(observation)
        if len(self._observed) + self._dropped > MOST_READ:
            self.read(_best_and_latest(self._observed))

    def draw(self, fixed: Values, is_new: Callable[[Values], bool]) -> Values | None:
        """None if a few tries find nothing new. `fixed` holds what conditions may refer to."""
        for sampler in self._samplers:
            self._study.sampler = sampler
            for _ in range(TRIES_FOR_A_NEW_SAMPLE):
                trial, params = self._study.ask(), Values()
                for key, parameter in self._params.items():
                    if parameter.applies(fixed | params):
                        within = self._distributions[key]
                        params[key] = parameter.decode(_suggest(trial, key, within))
                if is_new(params):
                    # While it runs, the sampler steers other workers away from it.
                    self._asked[canonical(params)] = trial
                    return params
                self._study.tell(trial, state=TrialState.FAIL)
                self._dropped += 1
        return None


def _best_and_latest(observed: list[Observation]) -> list[Observation]:
    """The best are those that the fewest others beat in every objective."""
    earlier, latest = observed[:-LATEST_KEPT], observed[-LATEST_KEPT:]
    scored = [each for each in earlier if each.scores]
    if not scored:
        return latest
    scores = np.array([each.scores for each in scored])
    beaten_by = (scores[:, None] < scores[None]).all(2).sum(1)
    return [scored[at] for at in sorted(beaten_by.argsort(kind="stable")[:BEST_KEPT])] + latest


def _suggest(trial: optuna.Trial, key: str, within: distributions.BaseDistribution) -> object:
    if isinstance(within, distributions.CategoricalDistribution):
        return trial.suggest_categorical(key, within.choices)
    if isinstance(within, distributions.IntDistribution):
        return trial.suggest_int(key, within.low, within.high, step=within.step, log=within.log)
    assert isinstance(within, distributions.FloatDistribution)
    return trial.suggest_float(key, within.low, within.high, step=within.step, log=within.log)
