"""Which configuration to try next. Everything here is rebuilt from the record's trials."""

from collections import deque
from collections.abc import Iterable, Iterator

from surg.digests import derive_seed
from surg.engine.dotted_keys import Values
from surg.search.definition import Definition
from surg.search.space import combinations
from surg.search.strategy.cost_aware import PrefixSearch
from surg.search.strategy.sampling import Observation, Sampler
from surg.search.trial import Trial


class Proposer:
    """The baseline; the listed configurations; samples; and whatever a finite space has left."""

    def __init__(self, definition: Definition, earlier: Iterable[Trial]) -> None:
        self._definition, space, trials = definition, definition.space, list(earlier)
        # A continued sweep must not draw the first run's random numbers again.
        seed = derive_seed(definition.values["seed"], "search", len(trials))
        self._listed = deque([space.baseline, *space.configurations])
        self._grid = combinations(space.params, definition.values)
        self._sampler: Sampler | None = None
        self._prefixes: PrefixSearch | None = None
        if space.params and space.cost_aware:
            self._prefixes = PrefixSearch(definition, seed)
        elif space.params and space.sampler != "grid":
            count = len(space.objectives)
            self._sampler = Sampler(space.sampler, space.params, seed, objectives=count)
        self._seen: set[str] = set()
        for trial in trials:
            self._begin(trial.params)
            self.learn(trial)

    def propose(self) -> Values | None:
        """A configuration that no trial has had; None once there is none."""
        for params in self._candidates():
            if self._is_new(params):
                self._begin(params)
                return params
        return None

    def learn(self, trial: Trial) -> None:
        if not trial.is_over:
            return
        signs = [objective.sign for objective in self._definition.space.objectives]
        scores = [sign * value for sign, value in zip(signs, trial.values or (), strict=False)]
        observation = Observation(trial.params, scores or None)
        if self._sampler:
            self._sampler.learn(observation)
        if self._prefixes:
            self._prefixes.learn(observation, trial.outcome.stage_seconds)

    def _is_new(self, params: Values) -> bool:
        return self._definition.identity(params) not in self._seen

    def _begin(self, params: Values) -> None:
        self._seen.add(self._definition.identity(params))
        if self._prefixes:
            self._prefixes.begin(params)

    def _candidates(self) -> Iterator[Values]:
        while self._listed:
            yield self._listed.popleft()
        if self._sampler and (sample := self._sampler.draw(self._definition.values, self._is_new)):
            yield sample
        while self._prefixes and (sample := self._prefixes.draw()):
            self._prefixes.begin(sample)  # even a repeat, so that it is not drawn again
            yield sample
        for params in self._grid:  # noqa: UP028 (`yield from` would close the grid with the caller)
            yield params
