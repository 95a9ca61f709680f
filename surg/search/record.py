"""A sweep's one durable record: an Optuna study. MLflow and `surg status` are its views."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from surg.errors import BusyError, UserError, suggest
from surg.home import check_name, state_folder, write_atomically
from surg.pipeline.keys import Values
from surg.search.definition import FORMAT_VERSION, Definition
from surg.search.outcome import Outcome
from surg.search.studies import studies

LOCK_WAIT_SECONDS = 1.0  # `is_live` holds the lock for an instant

optuna.logging.set_verbosity(optuna.logging.WARNING)


@dataclass(frozen=True)
class Trial:
    number: int
    state: str  # Optuna's name
    params: Values
    value: float | None
    outcome: Outcome
    started: datetime | None
    ended: datetime | None

    @property
    def counts(self) -> bool:
        """Whether it counts towards `--trials`."""
        return self.state in ("COMPLETE", "PRUNED")

    @property
    def is_over(self) -> bool:
        return self.state not in ("RUNNING", "WAITING")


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

    def define(self, definition: Definition) -> None:
        if self.study is None:
            self.study = optuna.create_study(
                storage=self._storage,
                study_name=self.name,
                direction=definition.space.objective.direction,
            )
        if self.history and (conflicts := definition.conflicts_with(self.definition)):
            raise UserError(
                f"The sweep '{self.name}' exists with other settings, so its trials could not be "
                "compared with new ones. Choose another --name, or restore:\n  "
                + "\n  ".join(conflicts)
            )
        if self.note("id") is None:
            self.set_note("id", uuid.uuid4().hex)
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

    def best(self, trials: list[Trial] | None = None) -> Trial | None:
        """The earliest wins a tie."""
        sign = self.definition.space.objective.sign
        complete = [trial for trial in trials or self.trials() if trial.state == "COMPLETE"]
        return max(complete, key=lambda trial: sign * (trial.value or 0), default=None)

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
        template = optuna.trial.create_trial(
            state=TrialState.RUNNING,
            params={key: parameter.encode(params[key]) for key, parameter in native.items()},
            distributions={key: parameter.distribution() for key, parameter in native.items()},
            user_attrs={"params": params},
        )
        trial_id = self._storage.create_new_trial(self._study_id(), template)
        return _trial(self._storage.get_trial(trial_id), live=True)

    def end(self, number: int, outcome: Outcome) -> Trial:
        trial_id = self._storage.get_trial_id_from_study_id_trial_number(self._study_id(), number)
        self._storage.set_trial_user_attr(trial_id, "outcome", outcome.model_dump(mode="json"))
        if outcome.error:
            self._storage.set_trial_state_values(trial_id, TrialState.FAIL)
        else:
            value = outcome.metrics[self.definition.space.objective.metric]
            self._storage.set_trial_state_values(trial_id, TrialState.COMPLETE, [value])
        return _trial(self._storage.get_trial(trial_id), live=True)

    def _study_id(self) -> int:
        return self._storage.get_study_id_from_name(self.name)


def _trial(frozen: FrozenTrial, live: bool) -> Trial:
    over = frozen.state.is_finished()
    return Trial(
        number=frozen.number,
        state=frozen.state.name if over or live else "WAITING",
        params=frozen.user_attrs["params"],
        value=frozen.value,
        outcome=Outcome.model_validate(frozen.user_attrs["outcome"]) if over else Outcome(),
        started=frozen.datetime_start,
        ended=frozen.datetime_complete,
    )
