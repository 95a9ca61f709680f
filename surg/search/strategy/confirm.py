"""`--confirm`: chooses the trials to rerun after the search, and their fresh seeds or folds."""

from dataclasses import dataclass
from typing import Literal

from surg.engine.dotted_keys import Values
from surg.errors import UserError
from surg.search.definition import Definition
from surg.search.record import Record
from surg.search.trial import FOLD, Confirmation, Trial

DEFAULT_REPEATS = 3
DEFAULT_FOLDS = 5
CV_FOLD = "cv_fold"  # the recipe's key for a fold of the train and validation videos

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
    """Return each repeat's seed, and its fold if there is one."""
    space = definition.space
    for key in ["seed"] if on == "seeds" else ["seed", FOLD, CV_FOLD]:
        if key in space.params or any(key in listed for listed in space.listed_configurations):
            change = "the folds" if key == FOLD else key
            raise UserError(
                f"--confirm changes {change}, so the space must not. Take {key} out of the space."
            )
    first_seed = definition.values["seed"] + 1
    if on == "seeds":
        return [{"seed": first_seed + repeat} for repeat in range(repeats or DEFAULT_REPEATS)]
    count = _fold_count(definition, repeats)
    return [{CV_FOLD: [index, count], "seed": first_seed + index} for index in range(count)]


def _fold_count(definition: Definition, repeats: int | None) -> int:
    """Return into how many folds to divide the train and validation videos.

    A dataset's stored folds are not used, since they may train on the sweep's test videos.
    """
    from surg.data.splits.cross_validation import rows_by_video  # `surg status` does without it

    if definition.space.folds:
        raise UserError(
            "--confirm-on folds: this sweep is cross-validated already. Confirm it on seeds."
        )
    dataset = definition.dataset()
    videos = len(rows_by_video(dataset, dataset.splits(definition.values.get(FOLD))))
    if videos < 2:
        raise UserError(
            f"--confirm-on folds needs 2 train and validation videos, and "
            f"'{definition.dataset_name}' has {videos}. Import more videos, or confirm on seeds."
        )
    count = repeats or min(DEFAULT_FOLDS, videos)
    if not 2 <= count <= videos:
        raise UserError(
            f"--repeats {repeats}: the {videos} train and validation videos of "
            f"'{definition.dataset_name}' can make 2 to {videos} folds."
        )
    return count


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


def confirmation_failure(record: Record) -> str | None:
    """Return an error message if the latest confirmation has finished without ranking any trial.

    A trial is ranked only if all its reruns are complete.
    """
    ranking = record.confirmation_ranking()
    if not all(confirmed.is_finished and confirmed.mean is None for confirmed in ranking):
        return None
    reruns = [rerun for confirmed in ranking for rerun in confirmed.reruns if rerun]
    failed = [rerun for rerun in reruns if rerun.outcome.error]
    if not failed:
        return None
    error = max(failed, key=lambda rerun: rerun.number).outcome.error
    if len(failed) == len(reruns):
        return f"Every rerun failed, the last with: {error}"
    return f"Every confirmed trial has a failed rerun, the last with: {error}"
