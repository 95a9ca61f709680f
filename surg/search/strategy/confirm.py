"""Confirmation: which trials run again, and on which fresh seeds or folds."""

from dataclasses import dataclass
from typing import Literal

from surg.engine.dotted_keys import Values
from surg.errors import UserError
from surg.search.definition import Definition
from surg.search.record import Record
from surg.search.trial import FOLD, Confirmation, Trial

DEFAULT_REPEATS = 3

Fresh = Literal["seeds", "folds"]


@dataclass(frozen=True)
class Confirm:
    top: int
    fresh: list[Values]


def confirm_request(
    definition: Definition, top: int | None, on: Fresh = "seeds", repeats: int | None = None
) -> Confirm | None:
    if top is None and (repeats or on != "seeds"):
        raise UserError("--repeats and --confirm-on belong to a confirmation. Add --confirm K.")
    return None if top is None else Confirm(top, _fresh_values(definition, on, repeats))


def _fresh_values(definition: Definition, on: Fresh, repeats: int | None) -> list[Values]:
    """The change that each repeat makes. More repeats start with the changes of fewer."""
    key, space = "seed" if on == "seeds" else FOLD, definition.space
    if key in space.params or any(key in each for each in (space.baseline, *space.configurations)):
        raise UserError(
            f"--confirm changes {key}, so the space must not. Take it out of the space."
        )
    if on == "seeds":
        first = definition.values["seed"] + 1
        return [{key: first + repeat} for repeat in range(repeats or DEFAULT_REPEATS)]
    folds = _fresh_folds(definition)
    if repeats and repeats > len(folds):
        raise UserError(f"--repeats {repeats}: the data has only {len(folds)} fresh folds.")
    return [{key: fold} for fold in folds[:repeats]]


def _fresh_folds(definition: Definition) -> list[int]:
    """Folds with other validation frames, none of which belongs to the sweep's test split."""
    dataset = definition.dataset()

    def rows(fold: int | None, split: str) -> set[int]:
        return {row for row, name in enumerate(dataset.splits(fold)) if name == split}

    val, test = (rows(definition.values.get(FOLD), split) for split in ("val", "test"))
    by_fold = {fold: rows(fold, "val") for fold in range(dataset.fold_count)}
    if folds := [fold for fold, its in by_fold.items() if its != val and not its & test]:
        return folds
    raise UserError(
        f"--confirm-on folds: '{definition.dataset_name}' has no fold with other validation videos "
        "that leaves the test split unseen. Import it with --folds K, or confirm on seeds."
    )


def plan_confirmation(record: Record, confirm: Confirm) -> list[tuple[Trial, Values]]:
    """Note the confirmation in the record, and list the reruns that it still lacks.

    Those of one seed or fold stand together, since they share their early stages.
    """
    trials, top, fresh = record.trials(), confirm.top, confirm.fresh
    chosen = [t for at, t in enumerate(record.ranked(trials)) if at < top or t.number == 0]
    record.set_confirmation(Confirmation(trials=[trial.number for trial in chosen], fresh=fresh))
    standings = record.confirmation_ranking(trials)
    return [
        (standing.trial, change)
        for at, change in enumerate(fresh)
        for standing in standings
        if not ((rerun := standing.reruns[at]) and rerun.is_over)
    ]
