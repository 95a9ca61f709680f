"""Finds what a search has not tried yet: a choice that no trial had, or a key that never varied."""

from collections import defaultdict
from typing import Any

from surg.digests import derive_seed
from surg.engine.dotted_keys import Values
from surg.search.space import Parameters, activating_values, canonical_json
from surg.search.strategy.sampling import SpaceSampler


class UntriedValues:
    def __init__(self, params: Parameters, fixed: Values, seed: int) -> None:
        self._params = params
        self._fixed = fixed
        self._pinned = {key: value for key, value in fixed.items() if key not in params}
        self._tried: dict[str, set[str]] = defaultdict(set)  # by key, the values as JSON
        unconditional = {key: each.model_copy(update={"when": {}}) for key, each in params.items()}
        self._samplers = {
            key: SpaceSampler("random", {key: parameter}, derive_seed(seed, key))
            for key, parameter in unconditional.items()
        }

    def sample(self, key: str) -> Any:
        """Return a random value for the key, and if possible one that is untried."""
        sampler = self._samplers[key]
        tried = self._tried[key]
        untried = sampler.ask({}, lambda drawn: canonical_json(drawn[key]) not in tried)
        return (untried or sampler.ask({}, lambda _: True) or {})[key]

    def add(self, params: Values) -> None:
        """Note the values of a trial's active keys."""
        values = self._fixed | params
        for key, parameter in self._params.items():
            if parameter.is_active(values):
                self._tried[key].add(canonical_json(values.get(key)))

    def changes(self) -> list[tuple[str, Values]]:
        """Return each key with an untried value, in the space's order.

        The value comes with those that make its key active.
        """
        changes = []
        for key, parameter in self._params.items():
            conditions = activating_values(key, self._params)
            if not parameter.is_active(conditions | self._pinned):
                continue
            tried = self._tried[key]
            untried = [
                each for each in parameter.choices or [] if canonical_json(each) not in tried
            ]
            if parameter.choices is None and len(tried) < min(2, parameter.count()):
                untried = [self.sample(key)]
            changes += [(key, conditions | {key: value}) for value in untried]
        return changes
