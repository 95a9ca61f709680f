"""A search space, as its YAML file states it."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from optuna import distributions
from pydantic import Field, field_validator, model_validator

from surg.engine.dotted_keys import Values
from surg.execution.task import LATENCY
from surg.settings import Settings

# In a wheel the spaces are package data; in a checkout they are a top-level folder.
_PACKAGE = Path(__file__).parents[1]
_CANDIDATES = (_PACKAGE / "search_spaces", _PACKAGE.parent / "search_spaces")
BUILT_IN_SPACES = next(folder for folder in _CANDIDATES if folder.is_dir())


def canonical(values: object) -> str:
    return json.dumps(values, sort_keys=True)


class Objective(Settings):
    metric: str = "val/miou"
    """A validation metric of the pipeline, or `latency_ms`."""
    direction: Literal["maximize", "minimize"] = "maximize"
    """Which way is better. For latency, that is down unless stated."""

    @model_validator(mode="before")
    @classmethod
    def _a_name_is_enough(cls, written: Any) -> Any:
        written = {"metric": written} if isinstance(written, str) else written
        if isinstance(written, dict) and written.get("metric") == LATENCY:
            return {"direction": "minimize"} | written
        return written

    @property
    def sign(self) -> int:
        return 1 if self.direction == "maximize" else -1


class Pruning(Settings):
    percentile: float = Field(50, gt=0, lt=100)
    """A training stops if it scores below this percentile of earlier ones at the same point."""
    checks: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = Field((0.25, 0.5), min_length=1)
    """Those points, as shares of the training."""
    after_trials: int = Field(5, ge=1)
    """Nothing is stopped at a point until this many trainings have reached it."""
    least_seconds: float = Field(10, ge=0)
    """Shorter stages are left alone, since the checks would cost more than they save."""


class Parameter(Settings):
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
    def _one_value_or_many(cls, when: Any) -> Any:
        if not isinstance(when, dict):
            return when
        return {key: value if isinstance(value, list) else [value] for key, value in when.items()}

    @model_validator(mode="after")
    def _is_a_range_or_a_choice(self) -> Self:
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

    def applies(self, values: Mapping[str, Any]) -> bool:
        return all(values.get(key) in allowed for key, allowed in self.when.items())

    def distribution(self) -> distributions.BaseDistribution:
        if self.choices is not None:
            return distributions.CategoricalDistribution([self.encode(c) for c in self.choices])
        assert self.low is not None and self.high is not None
        if self.integer:
            step = int(self.step or 1)
            return distributions.IntDistribution(int(self.low), int(self._top()), self.log, step)
        return distributions.FloatDistribution(self.low, self._top(), self.log, self.step)

    def _top(self) -> float:
        """The highest value that the steps reach."""
        assert self.low is not None and self.high is not None
        return self.decode(self.low + (self.count() - 1) * self.step) if self.step else self.high

    def encode(self, value: Any) -> Any:
        """Optuna's choices must be scalars."""
        return canonical(value) if isinstance(value, list) else value

    def decode(self, encoded: Any) -> Any:
        if self.choices is not None:
            return next(choice for choice in self.choices if self.encode(choice) == encoded)
        if self.integer:
            return encoded
        if self.step and abs(encoded) < self.step * 1e-9:
            return 0.0  # what steps from below 0 leave of it has no right digit to round to
        return float(f"{encoded:.12g}")  # 0.3, not 0.30000000000000004

    def contains(self, value: Any) -> bool:
        if self.choices is not None:
            return value in self.choices
        assert self.low is not None and self.high is not None
        if not isinstance(value, int | float) or not self.low <= value <= self.high:
            return False
        steps = (value - self.low) / self.step if self.step else 0
        return math.isclose(steps, round(steps), abs_tol=1e-9)

    def count(self) -> float:
        """How many values there are; infinite for a continuous range."""
        if self.choices is not None:
            return len(self.choices)
        assert self.low is not None and self.high is not None
        step = self.step or self.integer
        return math.floor((self.high - self.low) / step + 1e-9) + 1 if step else math.inf

    def every_value(self) -> Iterator[Any]:
        if self.choices is not None:
            return iter(self.choices)
        assert self.low is not None
        points = (self.low + number * (self.step or 1) for number in range(int(self.count())))
        return (round(point) if self.integer else self.decode(point) for point in points)

    def extremes(self) -> list[Any]:
        """Every choice, or both ends of the range."""
        return self.choices or [self.low, self.high]

    def covers(self, earlier: "Parameter") -> bool:
        """Whether this is the earlier parameter, or a wider one."""
        if (self.when, self.log, self.step) != (earlier.when, earlier.log, earlier.step):
            return False
        if (self.choices is None) != (earlier.choices is None):
            return False
        needed = earlier.choices or [earlier.low, earlier._top()]
        return all(self.contains(value) for value in needed)


class Space(Settings):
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
    pruning: Pruning | None = None
    """Stop long trainings that lag behind earlier ones. `true` takes the defaults."""
    params: dict[str, Parameter] = {}  # noqa: RUF012
    """The recipe keys to search."""
    baseline: Values = {}  # noqa: RUF012
    """Trial 0: the published setting. Searched keys that it omits keep the recipe's values."""
    configurations: list[Values] = []  # noqa: RUF012
    """Trials to run after the baseline, before any is sampled."""
    diagnose: bool = False
    """Add the diagnostics to every trial."""

    @field_validator("params", mode="before")
    @classmethod
    def _nested_or_dotted(cls, params: Any) -> Any:
        if not isinstance(params, dict):
            return params
        dotted = {}
        for key, written in _parameters_in(params):
            if key in dotted:
                raise ValueError(f"{key} stands twice.")
            dotted[key] = written
        return dotted

    @field_validator("against", mode="before")
    @classmethod
    def _one_objective_or_many(cls, against: Any) -> Any:
        return [against] if isinstance(against, str | dict) else against

    @field_validator("pruning", mode="before")
    @classmethod
    def _a_switch_is_enough(cls, pruning: Any) -> Any:
        return ({} if pruning else None) if isinstance(pruning, bool) else pruning

    @model_validator(mode="after")
    def _goes_together(self) -> Self:
        if self.objective.metric == LATENCY:
            raise ValueError(f"objective: rank by a score, and list {LATENCY} under 'against'.")
        if len({objective.metric for objective in self.objectives}) < len(self.objectives):
            raise ValueError("against: a metric stands twice among the objectives.")
        if self.cost_aware and self.sampler == "grid":
            raise ValueError("cost_aware: a grid runs everything anyway. Choose another sampler.")
        if self.against and (self.cost_aware or self.pruning):
            key = "cost_aware" if self.cost_aware else "pruning"
            raise ValueError(f"{key} judges trials by one score. Remove it, or remove 'against'.")
        return self

    @property
    def objectives(self) -> list[Objective]:
        return [self.objective, *self.against]


def _parameters_in(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, written in section.items():
        inner = written if isinstance(written, dict) and "when" not in written else {}
        if any(isinstance(each, dict) for each in inner.values()):
            yield from _parameters_in(inner, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", written


def is_finite(params: Mapping[str, Parameter]) -> bool:
    return all(math.isfinite(parameter.count()) for parameter in params.values())


def combinations(params: Mapping[str, Parameter], fixed: Mapping[str, Any]) -> Iterator[Values]:
    """Every configuration that no continuous range is part of; the last key changes fastest."""

    def extend(chosen: Values, remaining: list[tuple[str, Parameter]]) -> Iterator[Values]:
        if not remaining:
            yield chosen
            return
        (key, parameter), *rest = remaining
        if not parameter.applies({**fixed, **chosen}):
            yield from extend(chosen, rest)
        elif math.isfinite(parameter.count()):
            for value in parameter.every_value():
                yield from extend(chosen | {key: value}, rest)

    return extend({}, list(params.items()))
