"""`--confirm`: chooses the trials to rerun after the search, and their fresh seeds or folds."""

from dataclasses import dataclass
from typing import Literal

from surg.engine.dotted_keys import Values
from surg.errors import UserError
from surg.search.definition import Definition
from surg.search.record import Record
from surg.search.trial import FOLD, Confirmation, Trial

DEFAULT_REPEATS = 3

ConfirmOn = Literal["seeds", "folds"]


@dataclass(frozen=True)
class ConfirmationRequest:
    """A request to rerun the best trials, and the baseline, on each of some seeds or folds."""

    top: int  # how many of the best trials
    fresh: list[Values]  # each as in `Rerun.fresh`


def request_confirmation(
    definition: Definition, top: int | None, on: ConfirmOn = "seeds", repeats: int | None = None
) -> ConfirmationRequest | None:
    """Return the request that `--confirm`, `--confirm-on` and `--repeats` make, if any."""
    if top is None:
        if repeats or on != "seeds":
            raise UserError("--repeats and --confirm-on belong to a confirmation. Add --confirm K.")
        return None
    return ConfirmationRequest(top, _fresh_values(definition, on, repeats))


def _fresh_values(definition: Definition, on: ConfirmOn, repeats: int | None) -> list[Values]:
    """Return each repeat's seed or fold. A longer list starts with a shorter one's values."""
    space = definition.space
    key = "seed" if on == "seeds" else FOLD
    if key in space.params or any(key in listed for listed in space.listed_configurations):
        raise UserError(
            f"--confirm changes {key}, so the space must not. Take it out of the space."
        )
    if on == "seeds":
        first_seed = definition.values["seed"] + 1
        return [{key: first_seed + repeat} for repeat in range(repeats or DEFAULT_REPEATS)]
    folds = _fresh_folds(definition)
    if repeats and repeats > len(folds):
        raise UserError(f"--repeats {repeats}: the data has only {len(folds)} fresh folds.")
    return [{key: fold} for fold in folds[:repeats]]


def _fresh_folds(definition: Definition) -> list[int]:
    """Return the folds whose validation frames differ from the sweep's, and are not test frames."""
    dataset = definition.dataset()

    def rows(fold: int | None, split: str) -> set[int]:
        return {row for row, name in enumerate(dataset.splits(fold)) if name == split}

    sweep_fold = definition.values.get(FOLD)
    sweep_val, sweep_test = rows(sweep_fold, "val"), rows(sweep_fold, "test")
    folds = []
    for fold in range(dataset.fold_count):
        val = rows(fold, "val")
        if val != sweep_val and val.isdisjoint(sweep_test):
            folds.append(fold)
    if not folds:
        raise UserError(
            f"--confirm-on folds: '{definition.dataset_name}' has no fold with other validation "
            "videos that leaves the test split unseen. Import it with --folds K, or confirm on "
            "seeds."
        )
    return folds


def plan_confirmation(record: Record, confirm: ConfirmationRequest) -> list[tuple[Trial, Values]]:
    """Store the confirmation, and return the trial and the seed or fold of each missing rerun.

    Reruns on the same seed or fold are adjacent, since they share their early stages.
    """
    trials = record.trials()
    numbers = [
        trial.number
        for rank, trial in enumerate(record.ranked(trials))
        if rank < confirm.top or trial.number == 0
    ]
    record.set_confirmation(Confirmation(trials=numbers, fresh=confirm.fresh))
    ranking = record.confirmation_ranking(trials)
    missing = []
    for repeat, fresh in enumerate(confirm.fresh):
        for confirmed in ranking:
            rerun = confirmed.reruns[repeat]
            if rerun is None or not rerun.is_finished:
                missing.append((confirmed.trial, fresh))
    return missing
