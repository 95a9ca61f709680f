"""Reads and writes a sweep's record, which is an Optuna study.

It is a sweep's only durable state. MLflow's runs and `surg status` are derived from it.
"""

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
from surg.search.space import canonical_json
from surg.search.study_storage import studies
from surg.search.trial import Confirmation, ConfirmedTrial, Rerun, Trial

LOCK_WAIT_SECONDS = 1.0  # `is_running` holds the lock for an instant
RERUNS_SUFFIX = "/reruns"  # names a sweep's second study; no sweep's own name has a slash

optuna.logging.set_verbosity(optuna.logging.WARNING)


def sweep_names() -> list[str]:
    return studies().names()


def open_sweep(name: str) -> "Record":
    """Return the record of an existing sweep."""
    names = sweep_names()
    if name not in names:
        raise UserError(f"No sweep is named '{name}'. {suggest(name, names)}")
    return Record(name)


def continued_definition(name: str) -> Definition | None:
    """Return the definition that a sweep of this name must continue, if there is one."""
    if name not in sweep_names():
        return None
    record = Record(name)
    return None if record.can_restart() else record.definition


@contextmanager
def open_as_driver(name: str, definition: Definition) -> Iterator["Record"]:
    """Yield the record of a new or continued sweep, while holding its driver lock."""
    folder = state_folder("sweeps") / check_name(name, "sweep")
    folder.mkdir(exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(studies().lock(name, LOCK_WAIT_SECONDS))
        except BusyError:
            raise UserError(
                f"The sweep '{name}' is already running. Watch it with: surg status {name}"
            ) from None
        record = Record(name)
        record.store_definition(definition)
        yield record


class Record:
    """A sweep's stored definitions, trials, reruns and notes.

    Methods that take `trials` read them from the study if none are given.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = state_folder("sweeps") / name
        self._storage = studies().open(name)
        self.study: optuna.Study | None = None
        self.history: list[Definition] = []  # the first definition, and each later change to it
        if name in optuna.get_all_study_names(self._storage):
            self.study = optuna.load_study(study_name=name, storage=self._storage)
            stored = self.study.user_attrs.get("definitions", [])
            if any(definition["format"] > FORMAT_VERSION for definition in stored):
                raise UserError(f"The sweep '{name}' was made by a newer surg. Upgrade to open it.")
            self.history = [Definition.model_validate(definition) for definition in stored]

    @property
    def definition(self) -> Definition:
        return self.history[-1]

    def can_restart(self) -> bool:
        """Return whether a new start would lose nothing: there is no trial, or all have failed."""
        trials = self.study.get_trials(deepcopy=False) if self.study and self.history else []
        return all(trial.state == TrialState.FAIL for trial in trials)

    def check_continues(self, definition: Definition) -> None:
        """Raise UserError if trials of this definition could not be compared with stored ones."""
        if self.can_restart():
            return
        if conflicts := definition.conflicts_with(self.definition):
            raise self._cannot_continue("exists with other settings", redacted(conflicts))
        scored = [trial for trial in self.trials() if trial.uses_budget]
        if scored and (files := definition.code_changed_since(self.definition, scored)):
            raise self._cannot_continue("ran with other code", files)

    def _cannot_continue(self, reason: str, changes: list[str]) -> UserError:
        return UserError(
            f"The sweep '{self.name}' {reason}, so its trials could not be compared with new ones. "
            "Choose another --name, or restore:\n  " + "\n  ".join(changes)
        )

    def store_definition(self, definition: Definition) -> None:
        """Store the definition of a new or continued sweep, and create its study if needed."""
        self.check_continues(definition)
        if self.study is not None and self.can_restart():
            optuna.delete_study(study_name=self.name, storage=self._storage)
            self.study = None
            self.history = []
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
        # This file keeps the dataset in the store, even after its name is removed or reused.
        write_atomically(self.folder / "dataset", definition.dataset_id)

    def is_running(self) -> bool:
        """Return whether a driver is running this sweep."""
        try:
            with studies().lock(self.name, 0):
                return False
        except BusyError:
            return True

    def notes(self) -> dict[str, Any]:
        """Return the study's user attributes, such as its precision and MLflow run ids."""
        assert self.study is not None
        return self.study.user_attrs

    def note(self, key: str) -> Any:
        return self.notes().get(key)

    def set_note(self, key: str, value: Any) -> None:
        assert self.study is not None
        self.study.set_user_attr(key, value)

    def trials(self) -> list[Trial]:
        """Return all trials, in order. Without a driver, an unfinished one is WAITING."""
        assert self.study is not None
        has_driver = self.is_running()
        return [
            _from_optuna(frozen, has_driver) for frozen in self.study.get_trials(deepcopy=False)
        ]

    def ranked(self, trials: list[Trial] | None = None) -> list[Trial]:
        """Return the complete trials, best first by the first objective. The earlier wins a tie.

        Those that predict only background come last. With a rare class, they can score best.
        """
        sign = self.definition.space.objective.sign
        complete = [trial for trial in trials or self.trials() if trial.state == "COMPLETE"]
        return sorted(
            complete, key=lambda trial: (trial.outcome.only_background, -sign * (trial.value or 0))
        )

    def best(self, trials: list[Trial] | None = None) -> Trial | None:
        """Return the trial with the best score. Unlike `winner`, it ignores any confirmation."""
        return next(iter(self.ranked(trials)), None)

    def pareto_front(self, trials: list[Trial] | None = None) -> list[Trial]:
        """Return the trials that no other dominates, in the order of `ranked`."""
        assert self.study is not None
        numbers = {frozen.number for frozen in self.study.best_trials}
        return [trial for trial in self.ranked(trials) if trial.number in numbers]

    def confirmation(self) -> Confirmation | None:
        """Return what the latest `--confirm` asked for, if there was one."""
        stored = self.note("confirmation")
        return Confirmation.model_validate(stored) if stored else None

    def set_confirmation(self, confirmation: Confirmation) -> None:
        if confirmation != self.confirmation():
            self.set_note("confirmation", confirmation.model_dump(mode="json"))

    def reruns(self) -> list[Rerun]:
        """Return the reruns of all confirmations so far. They have a study of their own."""
        try:
            study_id = self._storage.get_study_id_from_name(self.name + RERUNS_SUFFIX)
        except KeyError:
            return []
        has_driver = self.is_running()
        stored = self._storage.get_all_trials(study_id, deepcopy=False)
        return [cast(Rerun, _from_optuna(frozen, has_driver)) for frozen in stored]

    def confirmation_ranking(self, trials: list[Trial] | None = None) -> list[ConfirmedTrial]:
        """Return the latest confirmation's trials, best first by the mean of their reruns."""
        confirmation = self.confirmation()
        if confirmation is None:
            return []
        reruns = {(rerun.of, canonical_json(rerun.fresh)): rerun for rerun in self.reruns()}
        fresh_ids = [canonical_json(fresh) for fresh in confirmation.fresh]
        confirmed = [
            ConfirmedTrial(trial, [reruns.get((trial.number, fresh_id)) for fresh_id in fresh_ids])
            for trial in self.ranked(trials)
            if trial.number in confirmation.trials
        ]
        sign = self.definition.space.objective.sign
        return sorted(confirmed, key=lambda each: (each.mean is None, -sign * (each.mean or 0)))

    def final_ranking(self, trials: list[Trial]) -> list[ConfirmedTrial]:
        """Return `confirmation_ranking`, without the trials that have a failed rerun.

        It is empty until all reruns have finished, and again once a later trial has the best score.
        """
        best = self.best(trials)
        ranking = self.confirmation_ranking(trials)
        includes_best = any(confirmed.trial is best for confirmed in ranking)
        if includes_best and all(confirmed.is_finished for confirmed in ranking):
            return [confirmed for confirmed in ranking if confirmed.mean is not None]
        return []

    def winner(self, trials: list[Trial] | None = None) -> Trial | None:
        """Return the trial to promote: the first of `final_ranking`, or else `best`."""
        trials = trials or self.trials()
        ranking = self.final_ranking(trials)
        return ranking[0].trial if ranking else self.best(trials)

    def begin(self, params: Values) -> Trial:
        """Add a running trial with these params."""
        # surg reads the params from the user attribute. Optuna's own tools read these two.
        optuna_params, distributions = {}, {}
        for key, original in self.history[0].space.params.items():
            # Optuna allows one list of choices per key, so choices added later are left out.
            parameter = original if original.choices else self.definition.space.params[key]
            if key in params and parameter.contains(params[key]):
                optuna_params[key] = parameter.encode(params[key])
                distributions[key] = parameter.distribution()
        return self._add_running_trial(
            self.name,
            params=optuna_params,
            distributions=distributions,
            user_attrs={"params": params},
        )

    def begin_rerun(self, trial: Trial, fresh: Values) -> Trial:
        """Add a running rerun of a trial, or return the same one if it was interrupted."""
        assert self.study is not None
        for rerun in self.reruns():
            if (rerun.of, rerun.fresh) == (trial.number, fresh):
                return rerun
        study_name = self.name + RERUNS_SUFFIX
        optuna.create_study(
            storage=self._storage,
            study_name=study_name,
            directions=self.study.directions,
            load_if_exists=True,
        )
        user_attrs = {"params": trial.params | fresh, "rerun": {"of": trial.number, "fresh": fresh}}
        return self._add_running_trial(study_name, user_attrs=user_attrs)

    def _add_running_trial(self, study_name: str, **fields: Any) -> Trial:
        template = optuna.trial.create_trial(state=TrialState.RUNNING, **fields)
        study_id = self._storage.get_study_id_from_name(study_name)
        trial_id = self._storage.create_new_trial(study_id, template)
        return _from_optuna(self._storage.get_trial(trial_id), has_driver=True)

    def end(self, number: int, outcome: Outcome, *, rerun: bool = False) -> Trial:
        """Store the outcome of a trial or rerun. One that lacks an objective's value fails."""
        metrics = [objective.metric for objective in self.definition.space.objectives]
        missing = [metric for metric in metrics if metric not in outcome.metrics]
        values = None
        if outcome.pruned:
            state = TrialState.PRUNED
        elif outcome.error or missing:
            state = TrialState.FAIL
            error = outcome.error or f"The objective {missing[0]} is not a number."
            outcome = outcome.model_copy(update={"error": error})
        else:
            state = TrialState.COMPLETE
            values = [outcome.metrics[metric] for metric in metrics]

        study_name = self.name + RERUNS_SUFFIX if rerun else self.name
        study_id = self._storage.get_study_id_from_name(study_name)
        trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, number)
        stored_outcome = redacted(outcome.model_dump(mode="json"))
        self._storage.set_trial_user_attr(trial_id, "outcome", stored_outcome)
        self._storage.set_trial_state_values(trial_id, state, values)
        return _from_optuna(self._storage.get_trial(trial_id), has_driver=True)


def _from_optuna(frozen: FrozenTrial, has_driver: bool) -> Trial:
    attrs = frozen.user_attrs
    is_finished = frozen.state.is_finished()
    trial_class = Rerun if "rerun" in attrs else Trial
    return trial_class(
        number=frozen.number,
        state=frozen.state.name if is_finished or has_driver else "WAITING",
        params=attrs["params"],
        values=tuple(frozen.values) if frozen.values else None,
        outcome=Outcome.model_validate(attrs["outcome"]) if is_finished else Outcome(),
        started=frozen.datetime_start,
        ended=frozen.datetime_complete,
        **attrs.get("rerun", {}),
    )
