"""A sweep's one durable record: an Optuna study. MLflow and `surg status` are its views."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import optuna
from optuna.trial import FrozenTrial, TrialState

from surg.engine.dotted_keys import Values
from surg.errors import BusyError, UserError, suggest
from surg.execution.task import Outcome
from surg.home import check_name, state_folder, write_atomically
from surg.redact import redacted
from surg.search.definition import FORMAT_VERSION, Definition
from surg.search.space import canonical
from surg.search.studies import studies
from surg.search.trial import Confirmation, Rerun, Standing, Trial

LOCK_WAIT_SECONDS = 1.0  # `is_live` holds the lock for an instant
RERUNS = "/reruns"  # ends the name of a sweep's second study; no sweep's own name has a slash

optuna.logging.set_verbosity(optuna.logging.WARNING)


def sweep_names() -> list[str]:
    return studies().names()


def open_sweep(name: str) -> "Record":
    if name not in (names := sweep_names()):
        raise UserError(f"No sweep is named '{name}'. {suggest(name, names)}")
    return Record(name)


@contextmanager
def drive_sweep(name: str, definition: Definition) -> Iterator["Record"]:
    """Create or continue a sweep, as its only driver."""
    (state_folder("sweeps") / check_name(name, "sweep")).mkdir(exist_ok=True)
    with ExitStack() as held:
        try:
            held.enter_context(studies().lock(name, LOCK_WAIT_SECONDS))
        except BusyError:
            raise UserError(
                f"The sweep '{name}' is already running. Watch it with: surg status {name}"
            ) from None
        record = Record(name)
        record.define(definition)
        yield record


class Record:
    def __init__(self, name: str) -> None:
        self.name, self.folder = name, state_folder("sweeps") / name
        self._storage = studies().open(name)
        self.study: optuna.Study | None = None
        self.history: list[Definition] = []  # the first, and each widening
        if name in optuna.get_all_study_names(self._storage):
            self.study = optuna.load_study(study_name=name, storage=self._storage)
            stored = self.study.user_attrs.get("definitions", [])
            if any(definition["format"] > FORMAT_VERSION for definition in stored):
                raise UserError(f"The sweep '{name}' was made by a newer surg. Upgrade to open it.")
            self.history = [Definition.model_validate(definition) for definition in stored]

    @property
    def definition(self) -> Definition:
        return self.history[-1]

    def _is_void(self) -> bool:
        """It was refused before it began, or every trial failed: nothing is lost by a new start."""
        trials = self.study.get_trials(deepcopy=False) if self.study and self.history else []
        return all(trial.state == TrialState.FAIL for trial in trials)

    def check_continues(self, definition: Definition) -> None:
        """Raise UserError if trials of this definition could not be compared with stored ones."""
        if self._is_void():
            return
        if conflicts := definition.conflicts_with(self.definition):
            raise UserError(
                f"The sweep '{self.name}' exists with other settings, so its trials could not be "
                "compared with new ones. Choose another --name, or restore:\n  "
                + "\n  ".join(redacted(conflicts))
            )
        scored = [trial for trial in self.trials() if trial.uses_budget]
        if scored and (files := definition.code_changed_since(self.definition, scored)):
            raise UserError(
                f"The sweep '{self.name}' ran with other code, so its trials could not be "
                "compared with new ones. Choose another --name, or restore:\n  "
                + "\n  ".join(files)
            )

    def define(self, definition: Definition) -> None:
        self.check_continues(definition)
        if self.study is not None and self._is_void():
            optuna.delete_study(study_name=self.name, storage=self._storage)
            self.study, self.history = None, []
        if self.study is None:
            self.study = optuna.create_study(
                storage=self._storage,
                study_name=self.name,
                directions=[objective.direction for objective in definition.space.objectives],
            )
        if self.note("id") is None:
            self.set_note("id", uuid.uuid4().hex)
        if self.note("unseeded") is None:
            self.set_note("unseeded", definition.unseeded_stages())
        if not self.history or definition != self.definition:
            self.history.append(definition)
            self.set_note("definitions", [entry.model_dump(mode="json") for entry in self.history])
        write_atomically(self.folder / "dataset", definition.dataset_id)  # keeps that data stored

    def is_live(self) -> bool:
        try:
            with studies().lock(self.name, 0):
                return False
        except BusyError:
            return True

    def notes(self) -> dict[str, Any]:
        assert self.study is not None
        return self.study.user_attrs

    def note(self, key: str) -> Any:
        return self.notes().get(key)

    def set_note(self, key: str, value: Any) -> None:
        assert self.study is not None
        self.study.set_user_attr(key, value)

    def trials(self) -> list[Trial]:
        """A trial whose driver is gone is WAITING: the same command runs it again."""
        assert self.study is not None
        live = self.is_live()
        return [_trial(frozen, live) for frozen in self.study.get_trials(deepcopy=False)]

    def ranked(self, trials: list[Trial] | None = None) -> list[Trial]:
        """Complete trials by their first objective, the best first. The earliest wins a tie."""
        sign = self.definition.space.objective.sign
        complete = [trial for trial in trials or self.trials() if trial.state == "COMPLETE"]
        return sorted(complete, key=lambda trial: -sign * (trial.value or 0))

    def best(self, trials: list[Trial] | None = None) -> Trial | None:
        """By the search's own scores. See also `winner`."""
        return next(iter(self.ranked(trials)), None)

    def pareto_front(self, trials: list[Trial] | None = None) -> list[Trial]:
        """The Pareto front, in the order of `ranked`: trials that no other beats all round."""
        assert self.study is not None
        numbers = {frozen.number for frozen in self.study.best_trials}
        return [trial for trial in self.ranked(trials) if trial.number in numbers]

    def confirmation(self) -> Confirmation | None:
        noted = self.note("confirmation")
        return Confirmation.model_validate(noted) if noted else None

    def set_confirmation(self, confirmation: Confirmation) -> None:
        if confirmation != self.confirmation():
            self.set_note("confirmation", confirmation.model_dump(mode="json"))

    def reruns(self) -> list[Rerun]:
        """Those of every confirmation so far. They are kept apart from the trials."""
        try:
            study_id = self._storage.get_study_id_from_name(self.name + RERUNS)
        except KeyError:
            return []
        live, stored = self.is_live(), self._storage.get_all_trials(study_id, deepcopy=False)
        return [cast(Rerun, _trial(frozen, live)) for frozen in stored]

    def confirmation_ranking(self, trials: list[Trial] | None = None) -> list[Standing]:
        """The latest confirmation, by mean, the best first. Empty if there has been none."""
        if (confirmation := self.confirmation()) is None:
            return []
        reruns = {(rerun.of, canonical(rerun.fresh)): rerun for rerun in self.reruns()}
        standings = [
            Standing(trial, [reruns.get((trial.number, canonical(f))) for f in confirmation.fresh])
            for trial in self.ranked(trials)
            if trial.number in confirmation.trials
        ]
        sign = self.definition.space.objective.sign
        return sorted(standings, key=lambda each: (each.mean is None, -sign * (each.mean or 0)))

    def final_ranking(self, trials: list[Trial]) -> list[Standing]:
        """The standings that have a mean, once all are over. A later, better trial voids them."""
        best, standings = self.best(trials), self.confirmation_ranking(trials)
        is_current = any(standing.trial is best for standing in standings)
        if is_current and all(standing.is_over for standing in standings):
            return [standing for standing in standings if standing.mean is not None]
        return []

    def winner(self, trials: list[Trial] | None = None) -> Trial | None:
        """The leader of a settled confirmation; else `best`."""
        trials = trials or self.trials()
        return settled[0].trial if (settled := self.final_ranking(trials)) else self.best(trials)

    def begin(self, params: Values) -> Trial:
        assert self.study is not None
        # Optuna's own tools read these. It allows one list of choices per key, so use the first.
        native = {
            key: parameter
            for key, first in self.history[0].space.params.items()
            if key in params
            and (parameter := first if first.choices else self.definition.space.params[key])
            and parameter.contains(params[key])
        }
        return self._add(
            self.name,
            params={key: parameter.encode(params[key]) for key, parameter in native.items()},
            distributions={key: parameter.distribution() for key, parameter in native.items()},
            user_attrs={"params": params},
        )

    def begin_rerun(self, trial: Trial, fresh: Values) -> Trial:
        """Or take up the one that was interrupted."""
        assert self.study is not None
        for rerun in self.reruns():
            if (rerun.of, rerun.fresh) == (trial.number, fresh):
                return rerun
        name, directions = self.name + RERUNS, self.study.directions
        optuna.create_study(
            storage=self._storage, study_name=name, directions=directions, load_if_exists=True
        )
        facts = {"params": trial.params | fresh, "rerun": {"of": trial.number, "fresh": fresh}}
        return self._add(name, user_attrs=facts)

    def _add(self, study: str, **facts: Any) -> Trial:
        template = optuna.trial.create_trial(state=TrialState.RUNNING, **facts)
        study_id = self._storage.get_study_id_from_name(study)
        trial_id = self._storage.create_new_trial(study_id, template)
        return _trial(self._storage.get_trial(trial_id), live=True)

    def end(self, number: int, outcome: Outcome, *, rerun: bool = False) -> Trial:
        study_id = self._storage.get_study_id_from_name(self.name + RERUNS * rerun)
        trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, number)
        metrics = [objective.metric for objective in self.definition.space.objectives]
        state, values = TrialState.FAIL, None
        if outcome.pruned:
            state = TrialState.PRUNED
        elif not outcome.error and (missing := [m for m in metrics if m not in outcome.metrics]):
            error = f"The objective {missing[0]} is not a number."
            outcome = outcome.model_copy(update={"error": error})
        elif not outcome.error:
            state, values = TrialState.COMPLETE, [outcome.metrics[metric] for metric in metrics]
        noted = redacted(outcome.model_dump(mode="json"))
        self._storage.set_trial_user_attr(trial_id, "outcome", noted)
        self._storage.set_trial_state_values(trial_id, state, values)
        return _trial(self._storage.get_trial(trial_id), live=True)


def _trial(frozen: FrozenTrial, live: bool) -> Trial:
    over, noted = frozen.state.is_finished(), frozen.user_attrs
    return (Rerun if "rerun" in noted else Trial)(
        number=frozen.number,
        state=frozen.state.name if over or live else "WAITING",
        params=noted["params"],
        values=tuple(frozen.values) if frozen.values else None,
        outcome=Outcome.model_validate(noted["outcome"]) if over else Outcome(),
        started=frozen.datetime_start,
        ended=frozen.datetime_complete,
        **noted.get("rerun", {}),
    )
