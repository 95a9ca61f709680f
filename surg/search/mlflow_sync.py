"""Bringing MLflow up to date with a sweep's record: at any time, any number of times."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from surg.engine.cache import StageCache
from surg.engine.dotted_keys import recipe_yaml
from surg.errors import UserError
from surg.progress import console
from surg.redact import cause_of, redacted, without_credentials
from surg.search.record import Record
from surg.search.trial import Rerun, Trial
from surg.tracking.store import tracking_uri

if TYPE_CHECKING:
    from surg.tracking.runs import Run

STATUS = {
    "RUNNING": "RUNNING",
    "WAITING": "KILLED",
    "COMPLETE": "FINISHED",
    "PRUNED": "KILLED",
    "FAIL": "FAILED",
}
VIEW_METRICS = ("val/miou_old", "val/miou_new", "val/isi_iou", "val/mc_iou")
SECONDS_BETWEEN_WRITES = 2.0  # most light trials begin and end within it, and are written once
SECONDS_BETWEEN_RETRIES = 15.0
SECONDS_WHEN_HURRIED = 2.5
SECONDS_FOR_ANOTHER_WRITER = 60.0


class MlflowSync:
    def __init__(self, record: Record) -> None:
        from surg.tracking.runs import Experiment
        from surg.tracking.stages import StageRuns

        self._record, self._cache = record, StageCache()
        self._identity = f"sweep/{record.note('id')}"
        self._stages, self.experiment = StageRuns(), Experiment(record.name)
        self.experiment.load(self._identity)
        self._noted = {key: run for key, run in record.notes().items() if key.startswith("mlflow/")}

    def write_sweep(self, status: str, trials: list[Trial]) -> None:
        from surg.tracking.runs import Run, view_link

        definition = self._record.definition
        searched = [trial for trial in trials if not isinstance(trial, Rerun)]
        best, winner = self._record.best(searched), self._record.winner(searched)
        space = definition.space.model_dump_json(indent=2, exclude_defaults=True)
        metric = definition.space.objective.metric
        run = Run(
            identity=self._identity,
            name=self._record.name,
            status=status,
            params={"objective": metric},
            tags={
                "data": definition.dataset_name,  # a tag, since the same data can change its name
                "data.digest": definition.dataset_digest,
                "mlflow.note.content": f"[Trials, best first]({view_link(self.experiment.id)})",
            },
            files={
                "recipe.yaml": recipe_yaml(definition.pipeline, redacted(definition.values)),
                "space.json": redacted(space),
            },
        )
        if best and winner and best.value is not None:
            run.curves = {f"best/{metric}": [(best.number, best.value)]}
            run.tags["best.trial"] = str(winner.number)
        self._note("mlflow/sweep", self.experiment.write(run))
        objectives = [objective.metric for objective in definition.space.objectives]
        self.experiment.set_view(
            list(dict.fromkeys([*objectives, *VIEW_METRICS])),
            list(dict.fromkeys([*definition.space.params, *(k for t in trials for k in t.params)])),
            ascending=definition.space.objective.sign < 0,
        )

    def write_trial(self, trial: Trial) -> None:
        identity, key = f"{self._identity}/{trial.label}", f"mlflow/{trial.label}"
        run_id = self.experiment.run_id(identity)
        # An interrupted trial's run is KILLED too, so its status does not show that it is whole.
        is_pruned = trial.state == "PRUNED"
        is_stale = is_pruned and self._noted.get(f"{key}/pruned") != run_id
        if run_id is None or is_stale or not self.experiment.has(identity, STATUS[trial.state]):
            run_id = self.experiment.write(self._run_of(trial, identity))
        self._note(key, run_id)
        if is_pruned:
            self._note(f"{key}/pruned", run_id)

    def _run_of(self, trial: Trial, identity: str) -> "Run":
        from surg.tracking.runs import Run

        definition, outcome = self._record.definition, trial.outcome
        run = Run(
            identity=identity,
            name=_run_name(trial),
            status=STATUS[trial.state],
            params=redacted(trial.params),
            tags={"mlflow.parentRunId": str(self.experiment.run_id(self._identity))},
            ended=trial.ended.timestamp() if trial.ended else None,
        )
        if trial.started:
            run.started = trial.started.timestamp()
        if trial.is_over:
            # Under another name, a rerun's scores do not sort among the trials' own.
            prefix = "rerun/" if isinstance(trial, Rerun) else ""
            run.metrics = {prefix + name: value for name, value in outcome.metrics.items()}
            run.metrics |= {"seconds": outcome.seconds}
            run.tags |= {"state": trial.state, "computed": ", ".join(outcome.computed)}
            values = definition.shown_values(trial)
            run.files["recipe.yaml"] = recipe_yaml(definition.pipeline, values)
            found = {name: self._cache.find(key) for name, key in outcome.stages.items()}
            self._stages.attach(run, {name: entry for name, entry in found.items() if entry})
        if outcome.error:
            run.tags["error"] = outcome.error
            run.files["traceback.txt"] = outcome.traceback or ""
        return run

    def _note(self, key: str, run_id: str) -> None:
        if self._noted.get(key) != run_id:
            self._record.set_note(key, run_id)
            self._noted[key] = run_id

    def write_all(
        self, trials: list[Trial], status: str, in_time: Callable[[], bool] = lambda: True
    ) -> bool:
        """Whether all were written. Runs that say RUNNING come first, in case time runs out."""
        if self.experiment.run_id(self._identity) is None or status == "RUNNING":
            self.write_sweep("RUNNING", trials)
        is_open = partial(self.experiment.has, status="RUNNING")
        ordered = sorted(trials, key=lambda trial: not is_open(f"{self._identity}/{trial.label}"))
        written = 0
        while written < len(ordered) and in_time():
            self.write_trial(ordered[written])
            written += 1
        if status != "RUNNING":
            self.write_sweep(status, trials)
        return written == len(ordered)


def _run_name(trial: Trial) -> str:
    if isinstance(trial, Rerun):
        changes = (f"{key} {value}" for key, value in trial.fresh.items())
        return ", ".join([f"trial {trial.of}", *changes])
    return f"trial {trial.number}" if trial.number else "trial 0 (baseline)"


def _with_reruns(record: Record) -> list[Trial]:
    return [*record.trials(), *record.reruns()]


def sync_to_mlflow(record: Record) -> None:
    """After a kill or an outage. A live sweep's driver does this itself."""
    if record.is_live() or record.note("mirrored") == _fingerprint(trials := _with_reruns(record)):
        return
    from mlflow.exceptions import MlflowException

    try:
        with _writing(record).acquire(timeout=SECONDS_FOR_ANOTHER_WRITER):
            MlflowSync(record).write_all(trials, _final_status(trials))
    except Timeout:  # another command, or a driver that has just started, is at it
        return
    except MlflowException as error:
        uri, cause = without_credentials(tracking_uri()), cause_of(error)
        raise UserError(
            f"MLflow at {uri} cannot be used ({cause}). Check MLFLOW_TRACKING_URI."
        ) from None
    record.set_note("mirrored", _fingerprint(trials))


def _writing(record: Record) -> FileLock:
    """Two writers would each create the runs that neither has seen."""
    record.folder.mkdir(exist_ok=True)
    return FileLock(record.folder / "mirror.lock")


def _fingerprint(trials: list[Trial]) -> list[object]:
    return [without_credentials(tracking_uri()), len(trials), sum(t.is_over for t in trials)]


def _final_status(trials: list[Trial]) -> str:
    if not all(trial.is_over for trial in trials):
        return "KILLED"
    return "FINISHED" if any(trial.uses_budget for trial in trials) else "FAILED"


class BackgroundSync:
    """Mirrors a running sweep from a thread, so that a slow or absent MLflow holds up no trial."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._changed: dict[str, Trial] = {}
        self._closing, self._warned = threading.Event(), False
        self._until, self._wanted = float("inf"), threading.Event()
        record.set_note("mirrored", None)
        self._thread = threading.Thread(target=self._follow_alone, daemon=True)
        self._thread.start()

    def show(self, trial: Trial) -> None:
        self._changed[trial.label] = trial
        self._wanted.set()

    def close(self, *, hurry: bool = False) -> None:
        """In a hurry, trials that have no run yet are left for the next command."""
        if hurry:
            self._until = time.monotonic() + SECONDS_WHEN_HURRIED * 0.7
        self._closing.set()
        self._wanted.set()
        self._thread.join(SECONDS_WHEN_HURRIED if hurry else None)

    def _follow_alone(self) -> None:
        with _writing(self._record):
            self._follow()

    def _follow(self) -> None:
        mirror = None
        self._wanted.wait()  # until then the driver imports, and two importing threads can deadlock
        while True:
            last = self._closing.is_set()
            try:
                mirror = self._write(mirror, last)
            except Exception as error:  # any fault of MLflow's must leave the sweep running
                mirror = None  # what it knew of the runs may be out of date
                self._warn(error, last)
            if last:
                return
            self._closing.wait(SECONDS_BETWEEN_WRITES if mirror else SECONDS_BETWEEN_RETRIES)

    def _write(self, mirror: MlflowSync | None, last: bool) -> MlflowSync:
        if last:
            trials = [
                t if t.is_over else replace(t, state="WAITING") for t in _with_reruns(self._record)
            ]
            mirror = mirror or MlflowSync(self._record)
            if mirror.write_all(
                trials, _final_status(trials), lambda: time.monotonic() < self._until
            ):
                self._record.set_note("mirrored", _fingerprint(trials))
        elif mirror is None:
            mirror = MlflowSync(self._record)
            mirror.write_all(
                _with_reruns(self._record), "RUNNING", lambda: not self._closing.is_set()
            )
        else:
            for label in takewhile(lambda _: not self._closing.is_set(), list(self._changed)):
                mirror.write_trial(self._changed.pop(label))
        return mirror

    def _warn(self, error: Exception, last: bool) -> None:
        cause = cause_of(error)
        if last:
            console.print(f"MLflow is behind ({cause}). Run this command again to catch it up.")
        elif not self._warned:
            console.print(
                f"MLflow does not answer ({cause}). The sweep goes on without it for now."
            )
        self._warned = True
