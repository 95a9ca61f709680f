"""The loop of a single Ray Train worker.

The worker stays alive between trials, with its data, models and features in memory.
"""

import gc
import math
import os
import socket
import time
import traceback
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import ray
import torch
from safetensors.numpy import load_file

from surg.data.store.catalog import dataset_by_id
from surg.data.store.dataset import Dataset
from surg.engine.entry import DamagedEntryError
from surg.engine.pruner import PrunedError, Pruner
from surg.engine.runner import PlanState, WorkerCountError
from surg.engine.stage import BaseJob, Node, Plan
from surg.errors import FULL_DISK, BusyError, StoppedError, UserError, is_disk_full
from surg.execution.task import LATENCY, Outcome, Task, Validation
from surg.execution.time_limit import SpeedCheck, TooSlowError
from surg.execution.trainers import WorkerConfig
from surg.inference.latency import latency_ms
from surg.inference.loader import load_segmenter
from surg.metrics.counts import COUNTS_FILE, VideoCounts
from surg.pipeline.edits import changed_code
from surg.pipeline.folds import FOLD
from surg.pipeline.inputs import changed_input
from surg.pipeline.loading import build_recipe
from surg.pipeline.recipe import Recipe
from surg.pipeline.runner import Runner
from surg.pipeline.workspace import Workspace
from surg.redact import without_credentials
from surg.training.device import Precision, best_precision
from surg.training.distributed import RankLostError

REPORT_INTERVAL_SECONDS = 0.5

ShouldStop = Callable[[Validation], bool]


class WorkerRunner(Runner):
    """A runner on a Ray Train worker, which keeps the broker informed of its stages."""

    def __init__(self, config: WorkerConfig, device: torch.device) -> None:
        workspace = Workspace(device, config.resources.gpus)
        super().__init__(workspace=workspace, report=self._report, on_computed=self._end_stage)
        self.workers = config.size
        self._broker = config.broker
        self._worker_id = config.worker_id
        self._reported_at = 0.0
        self.speed_check: SpeedCheck | None = None  # of the current task

    def run_stage(self, node: Node, job: BaseJob) -> None:
        if not node.stage.light:
            self._broker.start_stage.remote(self._worker_id, node.key(job.parents))
        if self.speed_check:
            self.speed_check.start_stage(is_shared=FOLD not in node.parents)
        share_checkpoint = job.checkpoint_saved

        def share_and_report_checkpoint() -> None:
            share_checkpoint()
            self._broker.report_checkpoint.remote(self._worker_id)

        job.checkpoint_saved = share_and_report_checkpoint
        super().run_stage(node, job)

    def should_stop(self, validation: Validation) -> bool:
        """Return whether Tune stops the trial at this validation."""
        return bool(ray.get(self._broker.should_stop.remote(self._worker_id, validation)))

    def _end_stage(self, node: Node) -> None:
        if not node.stage.light:
            self._broker.end_stage.remote(self._worker_id)

    def _report(self, label: str, done: int, total: int) -> None:
        if self.speed_check:
            self.speed_check.check(label, done, total)
        if done >= total or time.monotonic() > self._reported_at + REPORT_INTERVAL_SECONDS:
            self._reported_at = time.monotonic()
            self._broker.report_progress.remote(label, done, total)


def serve(config: WorkerConfig, device: torch.device) -> None:
    """Run the broker's tasks until it releases this worker."""
    runner = WorkerRunner(config, device)
    precision = best_precision(device)
    outcome = None
    while task := ray.get(config.broker.exchange.remote(config.worker_id, precision, outcome)):
        runner.speed_check = task.time_limit and SpeedCheck(task.time_limit)
        outcome = run_task(runner, task, runner.should_stop)
        if outcome.error and device.type == "cuda":
            ray.get(config.broker.finish.remote(config.worker_id, outcome))
            # A broken CUDA context raises here, so that the pool replaces this worker.
            torch.cuda.synchronize()


def make_pruner(stage: str, shares: list[float], should_stop: ShouldStop) -> Pruner:
    return Pruner(shares, lambda share, score: should_stop(Validation(stage, share, score)))


def run_task(runner: Runner, task: Task, should_stop: ShouldStop = lambda _: False) -> Outcome:
    """Run a task as far as this runner can, and return its outcome.

    An error in the trial is returned, not raised: it would recur, so it must not be retried.
    """
    started = time.perf_counter()
    pruners = {
        stage: make_pruner(stage, shares, should_stop) for stage, shares in task.validate_at.items()
    }
    state = PlanState(pruners=pruners)
    try:
        outcome = _run_plan(runner, task, state)
    except BusyError as error:
        outcome = Outcome(waiting_for=error.args[0])
    except WorkerCountError as error:
        outcome = Outcome(handover=(error.key, error.workers))
    except PrunedError as error:
        outcome = Outcome(pruned=True, too_slow=isinstance(error, TooSlowError))
    except RankLostError:
        raise
    except Exception as error:
        outcome = outcome_from_error(error)
    if outcome.error:  # it may have run out of memory; the next trial starts clean
        runner.workspace.clear()
        gc.collect()
        torch.cuda.empty_cache()
    outcome.stages = {name: entry.key for name, entry in state.entries.items()}
    outcome.stage_seconds = {name: entry.manifest.seconds for name, entry in state.entries.items()}
    outcome.checks = {stage: pruner.checks for stage, pruner in pruners.items() if pruner.checks}
    outcome.computed = state.computed
    outcome.precision = task.precision
    outcome.seconds = time.perf_counter() - started
    return outcome


def outcome_from_error(error: Exception) -> Outcome:
    """Return the outcome of a trial that raised this error, with credentials hidden."""
    if is_disk_full(error):
        summary = FULL_DISK
    elif isinstance(error, UserError | StoppedError):
        summary = str(error)
    else:
        first_line = str(error).strip().partition("\n")[0]
        summary = f"{type(error).__name__}: {first_line}"
    return Outcome(
        error=without_credentials(summary),
        traceback=without_credentials("".join(traceback.format_exception(error))),
        transient=type(error) is OSError or isinstance(error, ConnectionError | TimeoutError),
        fatal=is_disk_full(error) or isinstance(error, StoppedError),
    )


@lru_cache(maxsize=2)
def _open_dataset(dataset_id: str, home: str | None) -> Dataset:
    """Open a dataset once per worker. `home` only serves as part of the memo's key."""
    try:
        return dataset_by_id(dataset_id)
    except UserError as error:  # such as on a node that joined after the driver's check
        raise StoppedError(
            f"A worker on {socket.gethostname()} cannot read the dataset. On several nodes, set "
            f"SURG_STORAGE to a folder or bucket that all share. {error}"
        ) from error


def plan_task(task: Task) -> tuple[Recipe, Dataset, Plan]:
    """Build a task's recipe and plan.

    Raises:
        StoppedError: An input file or the code differs from what the driver saw.
    """
    recipe = build_recipe(task.pipeline, task.values, task.user_files)
    precision = recipe.resolve_precision(cast(Precision, task.precision))
    dataset = _open_dataset(task.dataset_id, os.environ.get("SURG_HOME"))
    plan = recipe.full_plan(dataset, precision, diagnose=task.diagnose)
    if location := changed_input(plan, task.values, task.inputs):
        raise StoppedError(
            f"'{location}' on {socket.gethostname()} is not what it was when the sweep began, "
            "so new trials could not be compared with earlier ones. Restore it."
        )
    if task.edits is not None and (files := changed_code(type(recipe), [plan], task.edits)):
        raise StoppedError(
            f"The code in {' and '.join(files)} on {socket.gethostname()} is not what it was when "
            "the sweep began, so new trials could not be compared with earlier ones. Restore it."
        )
    return recipe, dataset, plan


def _run_plan(runner: Runner, task: Task, state: PlanState) -> Outcome:
    recipe, dataset, plan = plan_task(task)
    runner.advance(plan, state)
    try:
        return _collect_results(runner, task, recipe, dataset, state)
    except DamagedEntryError as error:  # in a file that no stage reads, so the runner missed it
        runner.cache.discard(error.entry)
        runner.advance(plan, state)
        return _collect_results(runner, task, recipe, dataset, state)


def _collect_results(
    runner: Runner, task: Task, recipe: Recipe, dataset: Dataset, state: PlanState
) -> Outcome:
    all_metrics = recipe.metrics(state.entries)
    metrics = {name: value for name, value in all_metrics.items() if math.isfinite(value)}
    if task.latency:
        with TemporaryDirectory() as folder:  # it depends on the machine, so it is never cached
            recipe.package(state.entries, dataset, Path(folder))
            segmenter = load_segmenter(Path(folder), runner.workspace.device)
            metrics[LATENCY] = latency_ms(segmenter, dataset)
    if task.metric not in metrics and not recipe.cv_fold:  # another fold may have the class
        raise ArithmeticError(
            f"The objective {task.metric} is not a number. Is its class in the validation split?"
        )
    # The study stores the counts, so that a verdict needs no cache entry.
    tables = load_file(state.entries["evaluate"].path(COUNTS_FILE))
    counts = VideoCounts.of(tables, dataset.classes, *recipe.old_and_new(dataset))
    return Outcome(metrics=metrics, counts=counts.pack(), only_background=counts.only_background)
