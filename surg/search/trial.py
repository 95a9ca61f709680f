"""A sweep's trials, and the reruns that confirm the best of them."""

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
        """The value of the first objective, by which trials are ranked."""
        return self.values[0] if self.values else None

    @property
    def label(self) -> str:
        """An id that is unique among a sweep's trials and reruns."""
        return str(self.number)

    @property
    def uses_budget(self) -> bool:
        """Whether it counts towards `--trials`."""
        return self.state in ("COMPLETE", "PRUNED")

    @property
    def is_finished(self) -> bool:
        return self.state not in ("RUNNING", "WAITING")


@dataclass(frozen=True)
class Rerun(Trial):
    """A repeat of a trial on a fresh seed or fold.

    Reruns are numbered separately from trials. `params` includes `fresh`, so a rerun's recipe and
    stages are found in the same way as a trial's.
    """

    of: int  # the number of the trial that it repeats
    fresh: Values  # {"seed": n} or {"data.fold": n}

    @property
    def label(self) -> str:
        return f"rerun/{self.number}"


class Confirmation(Settings):
    """The stored request of the latest `--confirm`: rerun each trial on each seed or fold."""

    trials: list[int]  # the top K, and the baseline
    fresh: list[Values]  # each as in `Rerun.fresh`


@dataclass(frozen=True)
class ConfirmedTrial:
    """A trial that is part of a confirmation, with its reruns."""

    trial: Trial
    # In the order of `Confirmation.fresh`, so that two trials' reruns pair up. None: not started.
    reruns: list[Rerun | None]

    @property
    def is_finished(self) -> bool:
        return all(rerun and rerun.is_finished for rerun in self.reruns)

    @property
    def scores(self) -> list[float | None]:
        return [rerun.value if rerun else None for rerun in self.reruns]

    @property
    def mean(self) -> float | None:
        """The reruns' mean score, or None unless all are complete.

        The trial's own score is left out, since selecting by it has biased it.
        """
        scores = [score for score in self.scores if score is not None]
        return fmean(scores) if len(scores) == len(self.reruns) else None

    @property
    def reseeded(self) -> list[str]:
        """The stages that a rerun did not share with the trial, in the order of the plan."""
        trial_keys = self.trial.outcome.stages
        changed = [
            name
            for rerun in filter(None, self.reruns)
            for name, key in rerun.outcome.stages.items()
            if trial_keys.get(name) != key
        ]
        return list(dict.fromkeys(changed))
