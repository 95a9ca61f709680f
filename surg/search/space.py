"""The schema of a search space's YAML file, and functions that enumerate its configurations.

A configuration maps dotted recipe keys to values. A parameter is active while its `when` holds.
"""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from optuna import distributions
from pydantic import Field, field_validator, model_validator

from surg.engine.dotted_keys import Values, dotted_items
from surg.execution.task import LATENCY
from surg.settings import Settings

# In a wheel the spaces are package data; in a checkout they are a top-level folder.
_PACKAGE = Path(__file__).parents[1]
_CANDIDATES = (_PACKAGE / "search_spaces", _PACKAGE.parent / "search_spaces")
BUILT_IN_SPACES = next(folder for folder in _CANDIDATES if folder.is_dir())

STEP_TOLERANCE = 1e-9  # as a share of one step; it absorbs rounding errors


def canonical_json(values: object) -> str:
    """Return JSON with sorted keys, by which values can be compared and hashed."""
    return json.dumps(values, sort_keys=True)


class Objective(Settings):
    """A metric to optimise."""

    metric: str = "val/miou"
    """A validation metric of the pipeline, or `latency_ms`."""
    direction: Literal["maximize", "minimize"] = "maximize"
    """Which way is better. Latency is minimised unless you say otherwise."""

    @model_validator(mode="before")
    @classmethod
    def _expand_metric_name(cls, written: Any) -> Any:
        if isinstance(written, str):
            written = {"metric": written}
        if isinstance(written, dict) and written.get("metric") == LATENCY:
            return {"direction": "minimize"} | written
        return written

    @property
    def sign(self) -> int:
        """The factor that turns the metric into a score for which higher is better."""
        return 1 if self.direction == "maximize" else -1


class Pruning(Settings):
    """When to stop a training early."""

    percentile: float = Field(50, gt=0, lt=100)
    """A training stops if it scores below this percentile of earlier ones at the same point."""
    checks: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = Field((0.25, 0.5), min_length=1)
    """The points at which a training is validated, as shares of its updates."""
    after_trials: int = Field(5, ge=1)
    """Nothing is stopped at a point until this many trainings have reached it."""
    least_seconds: float = Field(10, ge=0)
    """Shorter stages are not checked, since the checks would cost more than they save."""


class Parameter(Settings):
    """The values that one searched key can take."""

    choices: list[Any] | None = Field(None, min_length=1)
    """The values to choose from, instead of a range."""
    low: float | None = None
    """The range's lowest value."""
    high: float | None = None
    """The range's highest value."""
    log: bool = False
    """Sample evenly on a logarithmic scale."""
    step: float | None = Field(None, gt=0)
    """Take only `low`, `low + step`, and so on."""
    when: dict[str, list[Any]] = {}  # noqa: RUF012 (pydantic copies it)
    """Search this key only while each of these keys has one of the given values."""
    integer: bool = False
    """Whole numbers. This follows from the recipe's field, and need not be written."""

    @field_validator("when", mode="before")
    @classmethod
    def _wrap_single_values(cls, when: Any) -> Any:
        if not isinstance(when, dict):
            return when
        return {key: value if isinstance(value, list) else [value] for key, value in when.items()}

    @model_validator(mode="after")
    def _check_choices_or_range(self) -> Self:
        if self.choices is not None:
            if self.low is not None or self.high is not None or self.log or self.step:
                raise ValueError("give either choices or a range, not both.")
            if any(isinstance(choice, dict) for choice in self.choices):
                # It would replace its whole section, the preset's values and `--set` included.
                raise ValueError("a choice is one key's value. List sets under 'configurations'.")
        elif self.low is None or self.high is None:
            raise ValueError("give either choices, or both low and high.")
        elif self.low >= self.high:
            raise ValueError(f"low ({self.low:g}) must be below high ({self.high:g}).")
        elif self.log and self.low <= 0:
            raise ValueError(f"a logarithmic range needs low above 0, not {self.low:g}.")
        elif self.log and self.step:
            raise ValueError("a range takes log or step, not both.")
        return self

    def is_active(self, values: Mapping[str, Any]) -> bool:
        """Return whether these recipe values meet every condition in `when`."""
        return all(values.get(key) in allowed for key, allowed in self.when.items())

    def distribution(self) -> distributions.BaseDistribution:
        if self.choices is not None:
            return distributions.CategoricalDistribution([self.encode(c) for c in self.choices])
        assert self.low is not None
        high = self._highest_value()
        if self.integer:
            step = int(self.step or 1)
            return distributions.IntDistribution(int(self.low), int(high), self.log, step)
        return distributions.FloatDistribution(self.low, high, self.log, self.step)

    def _highest_value(self) -> float:
        """Return `high`, or the last step that does not pass it."""
        assert self.low is not None and self.high is not None
        if not self.step:
            return self.high
        return self.decode(self.low + (self.count() - 1) * self.step)

    def encode(self, value: Any) -> Any:
        """Convert a recipe's value for Optuna, whose choices must be scalars."""
        return canonical_json(value) if isinstance(value, list) else value

    def decode(self, encoded: Any) -> Any:
        """Convert Optuna's value for the recipe, and remove rounding errors."""
        if self.choices is not None:
            return next(choice for choice in self.choices if self.encode(choice) == encoded)
        if self.integer:
            return encoded
        if self.step and abs(encoded) < self.step * STEP_TOLERANCE:
            return 0.0  # -0.3 + 3 * 0.1 is 5.6e-17, which the rounding below would keep
        return float(f"{encoded:.12g}")  # 0.3, not 0.30000000000000004

    def contains(self, value: Any) -> bool:
        if self.choices is not None:
            return value in self.choices
        assert self.low is not None and self.high is not None
        if not isinstance(value, int | float) or not self.low <= value <= self.high:
            return False
        steps = (value - self.low) / self.step if self.step else 0
        return math.isclose(steps, round(steps), abs_tol=STEP_TOLERANCE)

    def count(self) -> float:
        """Return the number of values, which is infinite for a continuous range."""
        if self.choices is not None:
            return len(self.choices)
        if not (self.step or self.integer):
            return math.inf
        assert self.low is not None and self.high is not None
        steps = (self.high - self.low) / (self.step or 1)
        return math.floor(steps + STEP_TOLERANCE) + 1

    def is_finite(self) -> bool:
        return math.isfinite(self.count())

    def all_values(self) -> Iterator[Any]:
        """Yield every value of a finite parameter."""
        if self.choices is not None:
            yield from self.choices
            return
        assert self.low is not None
        for index in range(int(self.count())):
            value = self.low + index * (self.step or 1)
            yield round(value) if self.integer else self.decode(value)

    def extremes(self) -> list[Any]:
        """Return every choice, or both ends of the range."""
        return self.choices or [self.low, self.high]

    def covers(self, earlier: "Parameter") -> bool:
        """Return whether this parameter equals the earlier one, or widens it."""
        if (self.when, self.log, self.step) != (earlier.when, earlier.log, earlier.step):
            return False
        if (self.choices is None) != (earlier.choices is None):
            return False
        needed = earlier.choices or [earlier.low, earlier._highest_value()]
        return all(self.contains(value) for value in needed)


Parameters = Mapping[str, Parameter]  # by dotted key; each comes after the keys in its `when`


class Space(Settings):
    """A search space: what to search, how, and by which objectives."""

    recipe: str = "surgcss"
    """A pipeline's name, or a recipe file, relative to this file."""
    set: Values = {}  # noqa: RUF012
    """Fixed values, as `--set` gives them."""
    objective: Objective = Objective()
    """What trials are ranked by."""
    against: list[Objective] = []  # noqa: RUF012
    """Further objectives, which are traded against the first on a Pareto front."""
    sampler: Literal["tpe", "gp", "random", "grid"] = "tpe"
    """How Optuna proposes values. `grid` takes every combination in order."""
    cost_aware: bool = False
    """Change early, costly stages only when the likely gain justifies their measured cost."""
    folds: int | None = Field(None, ge=2, le=20)
    """Cross-validate on this many folds of the train and validation videos."""
    timeout: float | None = Field(None, gt=0)
    """The time budget in seconds, if the command gives neither `--trials` nor `--timeout`."""
    pruning: Pruning | None = None
    """Stop long trainings that lag behind earlier ones. `true` takes the defaults."""
    params: dict[str, Parameter] = {}  # noqa: RUF012
    """The recipe keys to search."""
    baseline: Values = {}  # noqa: RUF012
    """The values of trial 0. Searched keys that it omits keep the recipe's values."""
    configurations: list[Values] = []  # noqa: RUF012
    """Trials to run after the baseline, before any is sampled."""
    diagnose: bool = False
    """Add the diagnostics to every trial."""

    @field_validator("params", mode="before")
    @classmethod
    def _flatten_params(cls, params: Any) -> Any:
        if not isinstance(params, dict):
            return params
        flat = {}
        for key, written in dotted_items(params, is_leaf=_is_parameter):
            if key in flat:
                raise ValueError(f"{key} is listed twice.")
            flat[key] = written
        return flat

    @field_validator("against", mode="before")
    @classmethod
    def _wrap_single_objective(cls, against: Any) -> Any:
        return [against] if isinstance(against, str | dict) else against

    @field_validator("pruning", mode="before")
    @classmethod
    def _expand_boolean(cls, pruning: Any) -> Any:
        if isinstance(pruning, bool):
            return {} if pruning else None
        return pruning

    @model_validator(mode="after")
    def _check_fields_agree(self) -> Self:
        if self.objective.metric == LATENCY:
            raise ValueError(f"objective: rank by a score, and list {LATENCY} under 'against'.")
        if len({objective.metric for objective in self.objectives}) < len(self.objectives):
            raise ValueError("against: a metric is listed twice among the objectives.")
        if self.cost_aware and self.sampler == "grid":
            raise ValueError("cost_aware: a grid runs everything anyway. Choose another sampler.")
        if self.against and (self.cost_aware or self.pruning):
            key = "cost_aware" if self.cost_aware else "pruning"
            raise ValueError(f"{key} needs a single objective. Remove it, or remove 'against'.")
        return self

    @property
    def objectives(self) -> list[Objective]:
        return [self.objective, *self.against]

    @property
    def listed_configurations(self) -> list[Values]:
        """The baseline, and then the other configurations that the file lists."""
        return [self.baseline, *self.configurations]


def _is_parameter(written: Mapping[str, Any]) -> bool:
    """Return whether a mapping under `params` is one parameter, rather than a section of them."""
    return "when" in written or not any(isinstance(value, dict) for value in written.values())


def combinations(params: Parameters, fixed: Values) -> Iterator[Values]:
    """Yield every configuration in grid order, in which the last key changes fastest.

    Those in which a continuous range is active are left out. `fixed` has the recipe's values.
    """

    def extend(chosen: Values, remaining: list[tuple[str, Parameter]]) -> Iterator[Values]:
        if not remaining:
            yield chosen
            return
        (key, parameter), *rest = remaining
        if not parameter.is_active(fixed | chosen):
            yield from extend(chosen, rest)
        elif parameter.is_finite():
            for value in parameter.all_values():
                yield from extend(chosen | {key: value}, rest)

    return extend({}, list(params.items()))


def extreme_configurations(key: str, params: Parameters) -> list[Values]:
    """Return a configuration for each extreme of one key, with the values that make it active."""
    conditions = activating_values(key, params)
    return [conditions | {key: value} for value in params[key].extremes()]


def activating_values(key: str, params: Parameters) -> Values:
    """Return values that meet a key's conditions, and in turn the conditions of those keys."""
    values: Values = {}
    for condition_key, allowed in params[key].when.items():
        if condition_key in params:
            values |= activating_values(condition_key, params)
        if allowed:
            values[condition_key] = allowed[0]
    return values


def extreme_trials(key: str, params: Parameters, fixed: Values, start: Values) -> list[Values]:
    """Return the params of the trials that move one key from `start` to each of its extremes.

    Unlike `extreme_configurations`, they keep to the space: a key that is not searched keeps its
    value in `fixed`, and inactive keys are left out.
    """
    trials = []
    for configuration in extreme_configurations(key, params):
        searched = {name: value for name, value in configuration.items() if name in params}
        trials.append(_without_inactive(start | searched, params, fixed))
    return trials


def _without_inactive(configuration: Values, params: Parameters, fixed: Values) -> Values:
    active = {key: value for key, value in configuration.items() if key not in params}
    for key, parameter in params.items():
        if key in configuration and parameter.is_active(fixed | active):
            active[key] = configuration[key]
    return active
