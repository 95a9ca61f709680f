"""Runs a sweep's trials on Ray Tune. A `TrialSource` chooses them, and receives their outcomes.

Tune's `OptunaSearch` is not used: it leaves NaN trials running, repeats configurations, and loses
finished trials when it is restored.
"""

from pathlib import Path
from typing import Any, Protocol
from unittest.mock import patch

import ray
from ray import tune
from ray.tune.search import Searcher

from surg.execution.task import Outcome, Task


class TrialSource(Protocol):
    """What Tune needs from a sweep's driver."""

    def next_task(self) -> Task | None: ...
    def is_done(self) -> bool: ...
    def should_stop(self) -> bool: ...
    def finish(self, number: int, outcome: Outcome) -> None: ...
    def requeue(self, number: int) -> None: ...


class _Searcher(Searcher):
    """Passes a `TrialSource`'s tasks to Tune, and their outcomes back."""

    def __init__(self, trials: TrialSource) -> None:
        super().__init__()
        self._trials = trials
        self._trial_numbers: dict[str, int] = {}  # by Tune's trial id

    def suggest(self, trial_id: str) -> Any:
        if task := self._trials.next_task():
            self._trial_numbers[trial_id] = task.number
            return {"task": _OpaqueTask(task)}
        # With no trial running, Tune waits for one, and does not ask its stopper.
        return Searcher.FINISHED if self._trials.is_done() or self._trials.should_stop() else None

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        number = self._trial_numbers.pop(trial_id)
        if result and "outcome" in result:
            self._trials.finish(number, Outcome.model_validate_json(result["outcome"]))
        else:
            self._trials.requeue(number)

    def save(self, checkpoint_path: str) -> None:
        """Save nothing: the Optuna study holds all the state."""

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its settings at the start, and the driver cannot be pickled


class _OpaqueTask:
    """Hides a task from Tune, which would copy, flatten and print a plain config many times."""

    def __init__(self, task: Task) -> None:
        self.json = task.model_dump_json()


class _Stopper(tune.Stopper):
    def __init__(self, trials: TrialSource) -> None:
        self._trials = trials

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._trials.should_stop()

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _DropFinishedTrials(tune.Callback):
    """Shortens Tune's list of trials, which it scans at every step and would slow down on."""

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        trials[:-1] = [trial for trial in trials[:-1] if not trial.is_finished()]


def _make_trainable(broker: Any) -> type[tune.Trainable]:
    class BrokerTrial(tune.Trainable):
        def step(self) -> dict[str, Any]:
            task = Task.model_validate_json(self.config["task"].json)
            outcome = ray.get(broker.run.remote(task))
            return {"outcome": outcome.model_dump_json(), "done": True}

        def reset_config(self, new_config: dict[str, Any]) -> bool:
            return True  # lets Tune reuse the actor

    return BrokerTrial


def tune_trials(trials: TrialSource, broker: Any, scratch: Path) -> None:
    """Run trials until `trials` is done or asks to stop."""
    # A trial only waits for a worker. If it held a CPU, trials could starve the workers forever.
    trainable = tune.with_resources(_make_trainable(broker), {"memory": 1e6})
    tuner = tune.Tuner(
        trainable,
        tune_config=tune.TuneConfig(
            search_alg=_Searcher(trials),
            num_samples=-1,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: str(trial.trial_id),
        ),
        run_config=tune.RunConfig(
            name="trials",
            storage_path=str(scratch),
            verbose=0,
            stop=_Stopper(trials),
            callbacks=[_DropFinishedTrials()],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )
    # For its usage report, which is off, Tune would import MLflow and every other tracker.
    with patch("ray.air._internal.usage.tag_callbacks"):
        tuner.fit()
