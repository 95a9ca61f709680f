"""Runs a sweep's trials on Ray Tune, which limits their number and time, stops and retries them.

Tune's `OptunaSearch` is not used: it leaves NaN trials running, repeats configurations, and loses
finished trials when it is restored.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import ConcurrencyLimiter, Searcher

from surg.errors import StoppedError
from surg.execution.nodes import current_node_id, node_selector
from surg.execution.pool import Pool
from surg.execution.task import Outcome, Task, TrialSource

MAX_ATTEMPTS = 5  # per trial


class _NotPickled:
    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its settings at the start, and the driver cannot be pickled


class _Searcher(_NotPickled, Searcher):
    """Passes a `TrialSource`'s tasks to Tune, and their outcomes back."""

    def __init__(self, trials: TrialSource, pool: Pool) -> None:
        super().__init__()
        self.pool = pool
        self._trials = trials
        self._trial_numbers: dict[str, int] = {}  # by Tune's trial id
        self._lost_starts = 0  # in a row

    def must_stop(self) -> bool:
        return bool(self._trials.failure or self.pool.error)

    def suggest(self, trial_id: str) -> Any:
        # With no trial running, Tune waits for one, and does not ask its stopper.
        if self.must_stop() or self._trials.is_done():
            return Searcher.FINISHED
        if task := self._trials.next_task():
            self._trial_numbers[trial_id] = task.number
            return {"task": _OpaqueTask(task)}
        return None

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        """Record a trial's outcome. With `error`, Tune makes no further attempt."""
        number = self._trial_numbers.pop(trial_id)
        outcome = None
        with suppress(ray.exceptions.RayError):  # the pool reports a lost broker
            outcome = ray.get(self.pool.broker.end.remote(trial_id, failed=error))
        self._lost_starts = 0 if outcome else self._lost_starts + 1
        if self._lost_starts >= MAX_ATTEMPTS:
            self.pool.error = StoppedError(f"Ray lost the actor of {MAX_ATTEMPTS} trials in a row.")
        # Tune does not retry a trial whose actor died between trials. And a training that saves
        # checkpoints between its losses, as on spot nodes, is not their cause.
        if outcome is None or (error and outcome.has_checkpoint):
            self._trials.requeue(number)
            return
        if error and outcome.worker_lost:
            outcome.error = f"Its worker died {MAX_ATTEMPTS} times; it may need more memory."
        elif error and outcome.transient:
            outcome.fatal = True  # a trial that was marked as failed would never run again
        try:
            self._trials.finish(number, outcome)
        except Exception as study_error:  # Tune would take it for the trial's, and hide it
            self.pool.error = study_error

    def save(self, checkpoint_path: str) -> None:
        """Save nothing: the Optuna study holds all the state."""


class _OneTrialPerWorker(ConcurrencyLimiter):
    """Runs as many trials as the cluster holds workers now, up to a limit."""

    def __init__(self, searcher: _Searcher, limit: int) -> None:
        super().__init__(searcher, limit)
        self._limit = limit

    def suggest(self, trial_id: str) -> Any:
        slots = cast(_Searcher, self.searcher).pool.slots
        self.set_max_concurrency(min(max(slots, 1), self._limit))
        return super().suggest(trial_id)


class _PruningScheduler(_NotPickled, FIFOScheduler):
    """Stops a trial whose validation is behind those of earlier trials.

    Tune's own schedulers follow one curve per trial, and forget it with the driver. Ours has a
    curve per stage, which the study keeps.
    """

    def __init__(self, trials: TrialSource) -> None:
        super().__init__()
        self._trials = trials

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        validation = result.get("validation")
        is_behind = validation and self._trials.is_behind(trial.config["task"].number, validation)
        return self.STOP if is_behind else self.CONTINUE

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        """Return the newest pending trial, which gets the actor that was just freed.

        An older one has an actor that is starting, which Tune would kill. With short trials, most
        actors would then never start.
        """
        newest_first = reversed(tune_controller.get_trials())
        latest = next(newest_first, None)
        return latest if latest and latest.status == Trial.PENDING else None


class _Stopper(_NotPickled, tune.Stopper):
    def __init__(self, searcher: _Searcher) -> None:
        self._searcher = searcher

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._searcher.must_stop()


class _OpaqueTask:
    """Hides a task from Tune, which would copy, flatten and print a plain config many times."""

    def __init__(self, task: Task) -> None:
        self.number = task.number
        self.json = task.model_dump_json()


def _make_trainable(broker: Any) -> type[tune.Trainable]:
    this_node = node_selector(current_node_id())

    class WorkerTrial(tune.Trainable):
        @classmethod
        def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
            # It only waits. With a CPU it could starve the workers forever, and on another node
            # than the driver's it would keep an autoscaler from removing that.
            return tune.PlacementGroupFactory([{"memory": 1e6}], bundle_label_selector=[this_node])

        def step(self) -> dict[str, Any]:
            """Run the trial on a worker, up to its next validation or its end."""
            task = Task.model_validate_json(self.config["task"].json)
            event = ray.get(broker.step.remote(self.trial_id, task))
            if not isinstance(event, Outcome):
                return {"validation": event}
            if event.can_retry:
                raise RuntimeError(event.traceback)
            return {"done": True}

        def reset_config(self, new_config: dict[str, Any]) -> bool:
            return True  # lets Tune reuse the actor

    return WorkerTrial


def tune_trials(
    trials: TrialSource, pool: Pool, concurrency: int, seconds: float, scratch: Path
) -> None:
    """Run trials until `trials` is done or has failed, or the time is up."""
    searcher = _Searcher(trials, pool)
    tune.Tuner(
        _make_trainable(pool.broker),
        tune_config=tune.TuneConfig(
            search_alg=_OneTrialPerWorker(searcher, concurrency),
            scheduler=_PruningScheduler(trials),
            time_budget_s=seconds,
            num_samples=-1,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: str(trial.trial_id),
        ),
        run_config=tune.RunConfig(
            name="trials",
            storage_path=str(scratch),
            verbose=0,
            stop=_Stopper(searcher),
            failure_config=tune.FailureConfig(max_failures=MAX_ATTEMPTS - 1),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    ).fit()
    if pool.error:
        raise pool.error
