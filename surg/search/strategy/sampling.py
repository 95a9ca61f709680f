"""Draws configurations with Optuna's samplers, on an in-memory study of bounded size.

A sample that would repeat a trial is dropped here, so it never enters the sweep's own study.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import optuna
from optuna import distributions, samplers
from optuna.trial import FrozenTrial, TrialState

from surg.engine.dotted_keys import Values
from surg.search.space import Parameters, canonical_json

MODEL_BASED_SAMPLERS = {"tpe": samplers.TPESampler, "gp": samplers.GPSampler}
ATTEMPTS_PER_SAMPLER = 8
# Sampling slows down as a study grows, so a full one is cut down to its best and latest trials.
MAX_STUDY_SIZE = 192
KEEP_BEST = 32
KEEP_LATEST = 96


class Observation(NamedTuple):
    params: Values
    scores: Sequence[float] | None  # higher is better; None, for pruned or failed, is the worst


class SpaceSampler:
    """Optuna's ask and tell for some parameters. `kind` is `tpe`, `gp` or `random`."""

    def __init__(
        self,
        kind: str,
        params: Parameters,
        seed: int,
        *,
        objective_count: int = 1,
        startup_trials: int = 10,
    ) -> None:
        self._kind = kind
        self._params = params
        self._objective_count = objective_count
        self._startup_trials = startup_trials
        self._seed_generator = np.random.default_rng(seed)
        self._distributions = {key: parameter.distribution() for key, parameter in params.items()}
        self.reset([])

    def reset(self, observations: Iterable[Observation]) -> None:
        """Replace the study with a new one that holds only these observations."""
        # Samplers remember the study that they saw, so a new study needs new ones.
        seed, fallback_seed = self._seed_generator.integers(2**32, size=2).tolist()
        self._samplers: list[samplers.BaseSampler] = []
        if sampler_class := MODEL_BASED_SAMPLERS.get(self._kind):
            self._samplers.append(sampler_class(seed=seed, n_startup_trials=self._startup_trials))
        # For when the first only repeats. With the same seed, it would repeat the startup trials.
        self._samplers.append(samplers.RandomSampler(fallback_seed))
        self._study = optuna.create_study(
            sampler=self._samplers[0], directions=["maximize"] * self._objective_count
        )
        self._running: dict[str, optuna.Trial] = {}  # by params
        self._observations: list[Observation] = []
        self._repeat_count = 0
        for observation in observations:
            self.tell(observation)

    def tell(self, observation: Observation) -> None:
        """Add a result to the study, whether or not this sampler drew its params."""
        state = TrialState.COMPLETE if observation.scores else TrialState.PRUNED
        if trial := self._running.pop(canonical_json(observation.params), None):
            self._study.tell(trial, observation.scores, state)
        else:
            self._study.add_trial(self._to_optuna(observation, state))
        self._observations.append(observation)
        if len(self._observations) + self._repeat_count > MAX_STUDY_SIZE:
            self.reset(_best_and_latest(self._observations))

    def ask(self, fixed: Values, is_new: Callable[[Values], bool]) -> Values | None:
        """Return a sample that `is_new` accepts, or None if a few attempts find none.

        `fixed` has the values of the other keys, to which conditions may refer.
        """
        for sampler in self._samplers:
            self._study.sampler = sampler
            for _ in range(ATTEMPTS_PER_SAMPLER):
                trial = self._study.ask()
                params = self._suggest_params(trial, fixed)
                if is_new(params):
                    # While it runs, the sampler steers other workers away from it.
                    self._running[canonical_json(params)] = trial
                    return params
                self._study.tell(trial, state=TrialState.FAIL)
                self._repeat_count += 1
        return None

    def _suggest_params(self, trial: optuna.Trial, fixed: Values) -> Values:
        params: Values = {}
        for key, parameter in self._params.items():
            if parameter.is_active(fixed | params):
                encoded = _suggest(trial, key, self._distributions[key])
                params[key] = parameter.decode(encoded)
        return params

    def _to_optuna(self, observation: Observation, state: TrialState) -> FrozenTrial:
        """Return a finished Optuna trial, without the values that lie outside the space."""
        params = {
            key: parameter.encode(observation.params[key])
            for key, parameter in self._params.items()
            if key in observation.params and parameter.contains(observation.params[key])
        }
        return optuna.trial.create_trial(
            state=state,
            values=observation.scores,
            params=params,
            distributions={key: self._distributions[key] for key in params},
        )


def _best_and_latest(observations: list[Observation]) -> list[Observation]:
    """Return the latest observations, and the earlier ones that the fewest others dominate."""
    earlier, latest = observations[:-KEEP_LATEST], observations[-KEEP_LATEST:]
    scored = [observation for observation in earlier if observation.scores]
    if not scored:
        return latest
    scores = np.array([observation.scores for observation in scored])  # (trials, objectives)
    is_dominated_by = (scores[:, None] < scores[None]).all(axis=2)  # (trials, trials)
    best_first = is_dominated_by.sum(axis=1).argsort(kind="stable")
    return [scored[index] for index in sorted(best_first[:KEEP_BEST])] + latest


def _suggest(trial: optuna.Trial, key: str, distribution: distributions.BaseDistribution) -> object:
    """Call the `suggest_` method that fits a distribution."""
    match distribution:
        case distributions.CategoricalDistribution(choices=choices):
            return trial.suggest_categorical(key, choices)
        case distributions.IntDistribution(low=low, high=high, step=step, log=log):
            return trial.suggest_int(key, low, high, step=step, log=log)
    assert isinstance(distribution, distributions.FloatDistribution)
    return trial.suggest_float(
        key, distribution.low, distribution.high, step=distribution.step, log=distribution.log
    )
