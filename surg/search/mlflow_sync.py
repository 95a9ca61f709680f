"""Brings MLflow up to date with a sweep's record. It is safe to repeat, at any time."""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from surg.engine.cache import StageCache
from surg.engine.dotted_keys import recipe_yaml
from surg.errors import UserError
from surg.progress import console
from surg.redact import cause_of, redacted, without_credentials
from surg.search.mlflow_experiment import SWEEP_RUN_NOTE, claim_new_sweep, sweep_experiment_id
from surg.search.record import Record, open_sweep, sweep_names
from surg.search.trial import Rerun, Trial
from surg.tracking.permissions import PermissionDeniedError, explain_outage, explain_refusals
from surg.tracking.store import tracking_uri

if TYPE_CHECKING:
    from surg.tracking.runs import Run

RUN_STATUS = {  # Optuna's trial state → MLflow's run status
    "RUNNING": "RUNNING",
    "WAITING": "KILLED",
    "COMPLETE": "FINISHED",
    "PRUNED": "KILLED",
    "FAIL": "FAILED",
}
VIEW_METRICS = ("val/miou_old", "val/miou_new", "val/isi_iou", "val/mc_iou")
SYNCED_NOTE = "mirrored"  # in the record: the `_fingerprint` of the last full sync
LOCK_FILE = "mirror.lock"
WRITE_INTERVAL_SECONDS = 2.0  # most light trials begin and end within it, and are written once
RETRY_INTERVAL_SECONDS = 15.0
HURRIED_CLOSE_SECONDS = 2.5
LOCK_TIMEOUT_SECONDS = 60.0


class MlflowSync:
    """Writes a sweep and its trials as MLflow runs, and stores the runs' ids in its record."""

    def __init__(self, record: Record) -> None:
        from surg.tracking.runs import Experiment
        from surg.tracking.stages import StageRuns

        self._record = record
        self._cache = StageCache()
        self._identity = f"sweep/{record.note('id')}"
        self.experiment = Experiment(sweep_experiment_id(record))
        self._stage_runs = StageRuns()
        self.experiment.load(self._identity)
        self._stored_run_ids = {
            key: run_id for key, run_id in record.notes().items() if key.startswith("mlflow/")
        }

    def write_all(
        self, trials: list[Trial], status: str, has_time: Callable[[], bool] = lambda: True
    ) -> bool:
        """Write the sweep's run, and its trials' runs for as long as `has_time()` is true.

        Return whether every trial was written.
        """

        def is_shown_running(trial: Trial) -> bool:
            return self.experiment.has_status(self._trial_identity(trial), "RUNNING")

        if self.experiment.run_id(self._identity) is None or status == "RUNNING":
            self.write_sweep("RUNNING", trials)
        wrote_all = True
        # Running ones go first, so that none is left running if time runs out.
        for trial in sorted(trials, key=is_shown_running, reverse=True):
            if not has_time():
                wrote_all = False
                break
            self.write_trial(trial)
        if status != "RUNNING":
            self.write_sweep(status, trials)
        return wrote_all

    def write_sweep(self, status: str, trials: list[Trial]) -> None:
        """Write the sweep's parent run, and save the view that lists its trials best first."""
        from surg.tracking.runs import Run, view_link

        definition = self._record.definition
        space = definition.space
        metric = space.objective.metric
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
                "space.json": redacted(space.model_dump_json(indent=2, exclude_defaults=True)),
            },
        )
        search_trials = [trial for trial in trials if not isinstance(trial, Rerun)]
        best = self._record.best(search_trials)
        winner = self._record.winner(search_trials)
        if best and winner and best.value is not None:
            run.curves = {f"best/{metric}": [(best.number, best.value)]}
            run.tags["best.trial"] = str(winner.number)
        self._store_run_id(SWEEP_RUN_NOTE, self.experiment.write(run))

        objectives = [objective.metric for objective in space.objectives]
        trial_params = [key for trial in trials for key in trial.params]
        self.experiment.set_view(
            metrics=list(dict.fromkeys([*objectives, *VIEW_METRICS])),
            params=list(dict.fromkeys([*space.params, *trial_params])),
            ascending=space.objective.sign < 0,
        )

    def write_trial(self, trial: Trial) -> None:
        """Write the trial's run, unless it is up to date."""
        identity = self._trial_identity(trial)
        note_key = f"mlflow/{trial.label}"
        pruned_note_key = f"{note_key}/pruned"
        run_id = self.experiment.run_id(identity)
        is_up_to_date = self.experiment.has_status(identity, RUN_STATUS[trial.state])
        is_pruned = trial.state == "PRUNED"
        # An interrupted trial's run is KILLED too, so a note says that the pruning was written.
        if is_pruned and self._stored_run_ids.get(pruned_note_key) != run_id:
            is_up_to_date = False
        if run_id is None or not is_up_to_date:
            run_id = self.experiment.write(self._trial_run(trial))
        self._store_run_id(note_key, run_id)
        if is_pruned:
            self._store_run_id(pruned_note_key, run_id)

    def _trial_identity(self, trial: Trial) -> str:
        return f"{self._identity}/{trial.label}"

    def _trial_run(self, trial: Trial) -> "Run":
        """Return the contents of the trial's run. This writes the runs of its shared stages."""
        from surg.tracking.runs import Run

        definition = self._record.definition
        outcome = trial.outcome
        run = Run(
            identity=self._trial_identity(trial),
            name=_run_name(trial),
            status=RUN_STATUS[trial.state],
            params=redacted(trial.params),
            tags={"mlflow.parentRunId": str(self.experiment.run_id(self._identity))},
            ended=trial.ended.timestamp() if trial.ended else None,
        )
        if trial.started:
            run.started = trial.started.timestamp()
        if trial.is_finished:
            # With a prefix, a rerun's scores are not sorted among those of the trials.
            prefix = "rerun/" if isinstance(trial, Rerun) else ""
            run.metrics = {prefix + name: value for name, value in outcome.metrics.items()}
            run.metrics |= {"seconds": outcome.seconds}
            run.tags |= {"state": trial.state, "computed": ", ".join(outcome.computed)}
            values = definition.shown_values(trial)
            run.files["recipe.yaml"] = recipe_yaml(definition.pipeline, values)
            for prefix, part in outcome.parts().items():
                found = {name: self._cache.find(key) for name, key in part.stages.items()}
                entries = {name: entry for name, entry in found.items() if entry}
                self._stage_runs.attach(run, entries, prefix)
            for index, fold in enumerate(outcome.folds):
                metric = definition.space.objective.metric
                if metric in fold.metrics:
                    run.metrics[f"fold-{index}/{metric}"] = fold.metrics[metric]
        if outcome.error:
            run.tags["error"] = outcome.error
            run.files["traceback.txt"] = outcome.traceback or ""
        return run

    def _store_run_id(self, note_key: str, run_id: str) -> None:
        if self._stored_run_ids.get(note_key) != run_id:
            self._record.set_note(note_key, run_id)
            self._stored_run_ids[note_key] = run_id


def sync_all_sweeps() -> dict[str, str | None]:
    """Bring MLflow up to date with every sweep, and return the ids of their parent runs by name."""
    run_ids = {}
    for name in sweep_names():
        record = open_sweep(name)
        sync_if_permitted(record)
        run_ids[name] = record.note(SWEEP_RUN_NOTE)
    return run_ids


def sync_if_permitted(record: Record) -> None:
    """Sync a sweep. If the user may not write to it, say so and go on."""
    try:
        sync_to_mlflow(record)
    except PermissionDeniedError as error:
        console.print(f"MLflow is behind. {error}")


def sync_to_mlflow(record: Record) -> None:
    """Write whatever MLflow lacks of a sweep, as after a kill or an outage.

    A running sweep is left to its driver.
    """
    if record.is_running():
        return
    trials = _trials_and_reruns(record)
    if record.note(SYNCED_NOTE) == _fingerprint(trials):
        return
    try:
        with (
            _writer_lock(record).acquire(timeout=LOCK_TIMEOUT_SECONDS),
            explain_outage(),
            _explain_refusals(record),
        ):
            MlflowSync(record).write_all(trials, _final_status(trials))
    except Timeout:  # another command, or a driver that has just started, is syncing it
        return
    record.set_note(SYNCED_NOTE, _fingerprint(trials))


class BackgroundSync:
    """Syncs a running sweep from a thread, so that a slow or absent MLflow delays no trial."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._pending: dict[str, Trial] = {}  # changed since they were last written, by label
        self._has_work = threading.Event()
        self._closing = threading.Event()
        self._deadline = float("inf")  # of the final sync
        self._has_warned = False
        self._refusal: str | None = None  # the message that was last printed
        record.set_note(SYNCED_NOTE, None)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def queue_trial(self, trial: Trial) -> None:
        """Queue a trial that has started or ended, to be written to MLflow."""
        self._pending[trial.label] = trial
        self._has_work.set()

    def close(self, *, hurry: bool = False) -> None:
        """Do the final sync, and wait for it.

        With `hurry`, wait only briefly, and leave the unwritten trials for the next command.
        """
        if hurry:  # the rest of the time is for the sweep's own run
            self._deadline = time.monotonic() + HURRIED_CLOSE_SECONDS * 0.7
        self._closing.set()
        self._has_work.set()
        self._thread.join(HURRIED_CLOSE_SECONDS if hurry else None)

    def _run(self) -> None:
        with _writer_lock(self._record):
            # Until then the driver is still importing, and two importing threads can deadlock.
            self._has_work.wait()
            sync = None
            while not self._closing.is_set():
                try:
                    with _explain_refusals(self._record):
                        sync = self._write_changes(sync)
                except UserError as error:  # only a person can fix it, so retries are useless
                    sync = None
                    self._report_refusal(error)
                    self._closing.wait()
                except Exception as error:  # no MLflow error may stop the sweep
                    sync = None  # its list of runs may be out of date
                    self._warn_once(error)
                self._closing.wait(WRITE_INTERVAL_SECONDS if sync else RETRY_INTERVAL_SECONDS)
            try:
                with _explain_refusals(self._record):
                    self._write_final(sync)
            except UserError as error:
                self._report_refusal(error)
            except Exception as error:
                cause = cause_of(error)
                console.print(f"MLflow is behind ({cause}). Run this command again to catch it up.")

    def _write_changes(self, sync: MlflowSync | None) -> MlflowSync:
        """Write the pending trials, or all trials at the start and after an error."""
        if sync is None:
            claim_new_sweep(self._record)
            sync = MlflowSync(self._record)
            trials = _trials_and_reruns(self._record)
            sync.write_all(trials, "RUNNING", lambda: not self._closing.is_set())
            return sync
        for label in list(self._pending):
            if self._closing.is_set():
                break
            sync.write_trial(self._pending.pop(label))
        return sync

    def _write_final(self, sync: MlflowSync | None) -> None:
        """Write every trial, with the unfinished ones as interrupted, and end the sweep's run."""
        trials = [
            trial if trial.is_finished else replace(trial, state="WAITING")
            for trial in _trials_and_reruns(self._record)
        ]
        claim_new_sweep(self._record)
        sync = sync or MlflowSync(self._record)
        if sync.write_all(trials, _final_status(trials), lambda: time.monotonic() < self._deadline):
            self._record.set_note(SYNCED_NOTE, _fingerprint(trials))

    def _report_refusal(self, error: UserError) -> None:
        if str(error) != self._refusal:
            console.print(f"The sweep goes on without MLflow, and loses nothing. {error}")
        self._refusal = str(error)

    def _warn_once(self, error: Exception) -> None:
        if not self._has_warned:
            cause = cause_of(error)
            console.print(
                f"MLflow does not answer ({cause}). The sweep goes on without it for now."
            )
        self._has_warned = True


def _explain_refusals(record: Record) -> AbstractContextManager[None]:
    return explain_refusals(
        f"write the runs of the sweep '{record.name}'",
        "Ask for EDIT permission on its experiment, and then run `surg ui`.",
    )


def _run_name(trial: Trial) -> str:
    if isinstance(trial, Rerun):
        changes = (f"{key} {value}" for key, value in trial.fresh.items())
        return ", ".join([f"trial {trial.of}", *changes])
    return f"trial {trial.number}" if trial.number else "trial 0 (baseline)"


def _trials_and_reruns(record: Record) -> list[Trial]:
    return [*record.trials(), *record.reruns()]


def _writer_lock(record: Record) -> FileLock:
    """Return the lock on writing this sweep to MLflow. Two writers would create duplicate runs."""
    record.folder.mkdir(exist_ok=True)
    return FileLock(record.folder / LOCK_FILE)


def _fingerprint(trials: list[Trial]) -> list[object]:
    """Return a value that changes when a trial begins or ends, or the MLflow store changes."""
    ended_count = sum(trial.is_finished for trial in trials)
    return [without_credentials(tracking_uri()), len(trials), ended_count]


def _final_status(trials: list[Trial]) -> str:
    """Return the MLflow status of a sweep that is no longer running."""
    if not all(trial.is_finished for trial in trials):
        return "KILLED"
    return "FINISHED" if any(trial.uses_budget for trial in trials) else "FAILED"
