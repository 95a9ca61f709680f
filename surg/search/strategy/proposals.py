"""Proposes the configuration of each new trial. Its state is rebuilt from the stored trials."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from surg.digests import derive_seed
from surg.engine.dotted_keys import Values
from surg.search.definition import Definition
from surg.search.space import combinations
from surg.search.strategy.cost_aware import BudgetLeft, CostAwareSearch
from surg.search.strategy.sampling import Observation, SpaceSampler
from surg.search.trial import Trial

MAX_COUNTED_CONFIGURATIONS = 256
UNLIMITED = BudgetLeft()


def _grid(definition: Definition) -> Iterator[Values]:
    """Return every combination of the searched keys. Without any, only listed trials run."""
    params = definition.space.params
    return combinations(params, definition.values) if params else iter(())


def _configuration_ids_if_few(definition: Definition) -> set[str] | None:
    space = definition.space
    if not all(parameter.is_finite() for parameter in space.params.values()):
        return None
    grid = list(islice(_grid(definition), MAX_COUNTED_CONFIGURATIONS))
    if len(grid) == MAX_COUNTED_CONFIGURATIONS:
        return None
    return {definition.configuration_id(params) for params in [*space.listed_configurations, *grid]}


class Proposer:
    """Proposes the baseline, the listed configurations, samples, and last the rest of the grid."""

    def __init__(self, definition: Definition, earlier: Iterable[Trial]) -> None:
        self._definition = definition
        space = definition.space
        trials = list(earlier)
        # A continued sweep must not draw the first run's random numbers again.
        seed = derive_seed(definition.values["seed"], "search", len(trials))
        self._listed = deque(space.listed_configurations)
        self._grid = _grid(definition)
        self._sampler: SpaceSampler | None = None
        self._cost_aware: CostAwareSearch | None = None
        if space.params and space.cost_aware:
            self._cost_aware = CostAwareSearch(definition, seed)
        elif space.params and space.sampler != "grid":
            objective_count = len(space.objectives)
            self._sampler = SpaceSampler(
                space.sampler, space.params, seed, objective_count=objective_count
            )
        self._small_space_ids = _configuration_ids_if_few(definition)
        self._tried: set[str] = set()  # configuration ids
        for trial in trials:
            if not trial.outcome.too_slow:  # this run may have the time for it
                self._mark_tried(trial.params)
                self.tell(trial)

    def propose(self, left: BudgetLeft = UNLIMITED) -> Values | None:
        """Return a configuration that no trial has had, or None if there is none."""
        for params in self._candidates(left):
            if self._is_new(params):
                self._mark_tried(params)
                return params
        return None

    def count_untried(self) -> float:
        """Return how many configurations are left. In a large space, that is infinite."""
        if self._small_space_ids is None:
            return math.inf
        return len(self._small_space_ids - self._tried)

    def tell(self, trial: Trial) -> None:
        """Pass a trial's result to the sampler. An unfinished trial is ignored."""
        if not trial.is_finished:
            return
        scores = None
        if trial.values and not trial.outcome.only_background:
            pairs = zip(self._definition.space.objectives, trial.values, strict=True)
            scores = [objective.sign * value for objective, value in pairs]
        observation = Observation(trial.params, scores)
        if self._sampler:
            self._sampler.tell(observation)
        if self._cost_aware:
            self._cost_aware.tell(observation, trial.outcome.stage_seconds)

    def _is_new(self, params: Values) -> bool:
        return self._definition.configuration_id(params) not in self._tried

    def _mark_tried(self, params: Values) -> None:
        self._tried.add(self._definition.configuration_id(params))
        if self._cost_aware:
            self._cost_aware.add(params)

    def _candidates(self, left: BudgetLeft) -> Iterator[Values]:
        while self._listed:
            yield self._listed.popleft()
        if self._sampler and (sample := self._sampler.ask(self._definition.values, self._is_new)):
            yield sample
        while self._cost_aware and (sample := self._cost_aware.ask(left)):
            self._cost_aware.add(sample)  # even if it is a repeat, so that it is not drawn again
            yield sample
        if self._cost_aware and not self._cost_aware.has_time(left):
            return
        for params in self._grid:  # noqa: UP028 (`yield from` would close the grid with the caller)
            yield params
