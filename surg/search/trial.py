"""What a sweep's record holds: trials, and the reruns that confirm the best of them."""

from dataclasses import dataclass
from datetime import datetime
from statistics import fmean

from surg.engine.dotted_keys import Values
from surg.execution.task import Outcome
from surg.settings import Settings

FOLD = "data.fold"


@dataclass(frozen=True)
class Trial:
    number: int
    state: str  # Optuna's name
    params: Values
    values: tuple[float, ...] | None  # in the order of `Space.objectives`; None unless complete
    outcome: Outcome
    started: datetime | None
    ended: datetime | None

    @property
    def value(self) -> float | None:
        """Of the first objective, by which trials are ranked."""
        return self.values[0] if self.values else None

    @property
    def label(self) -> str:
        """Unique within a sweep, reruns included."""
        return str(self.number)

    @property
    def uses_budget(self) -> bool:
        """Whether it counts towards `--trials`."""
        return self.state in ("COMPLETE", "PRUNED")

    @property
    def is_over(self) -> bool:
        return self.state not in ("RUNNING", "WAITING")


@dataclass(frozen=True)
class Rerun(Trial):
    """A trial again, on a fresh seed or fold.

    `number` counts the reruns alone. `params` includes `fresh`, so `Definition.trial_values`
    gives its recipe, and `outcome.stages` the keys of its stages, as for any trial.
    """

    of: int  # the trial's number
    fresh: Values  # {"seed": n} or {"data.fold": n}

    @property
    def label(self) -> str:
        return f"rerun/{self.number}"


class Confirmation(Settings):
    """What the latest `--confirm` asked for: each of these trials, with each of these changes."""

    trials: list[int]  # the top K, and trial 0
    fresh: list[Values]


@dataclass(frozen=True)
class Standing:
    """A trial in a confirmation."""

    trial: Trial
    # In the order of `Confirmation.fresh`, so that two standings pair up. None: not yet begun.
    reruns: list[Rerun | None]

    @property
    def is_over(self) -> bool:
        return all(rerun and rerun.is_over for rerun in self.reruns)

    @property
    def scores(self) -> list[float | None]:
        return [rerun.value if rerun else None for rerun in self.reruns]

    @property
    def mean(self) -> float | None:
        """None unless every rerun is complete. The search's own, lucky score is left out."""
        scores = [score for score in self.scores if score is not None]
        return fmean(scores) if len(scores) == len(self.reruns) else None

    @property
    def reseeded(self) -> list[str]:
        """The stages that a rerun did not share with the trial, in the order of the plan."""
        stages = (pair for rerun in self.reruns if rerun for pair in rerun.outcome.stages.items())
        original = self.trial.outcome.stages
        return list(dict.fromkeys(name for name, key in stages if original.get(name) != key))
