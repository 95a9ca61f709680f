"""A Ray Train worker's loop. It stays warm between trials, with its data, models and features."""

import gc
import math
import os
import socket
import time
import traceback
from functools import lru_cache
from typing import Any, cast

import ray
import torch
from safetensors.numpy import load_file

from surg.data.store.catalog import dataset_by_id
from surg.data.store.dataset import Dataset
from surg.engine.entry import DamagedEntryError
from surg.engine.pruner import PrunedError, Pruner
from surg.engine.runner import PlanState, WorkerCountError
from surg.engine.stage import Plan
from surg.errors import FULL_DISK, BusyError, StoppedError, UserError, is_disk_full
from surg.execution.latency import measure_latency
from surg.execution.resources import WorkerResources
from surg.execution.task import Outcome, Task
from surg.metrics.counts import COUNTS_FILE, VideoCounts
from surg.pipeline.edits import changed_code
from surg.pipeline.inputs import changed_input
from surg.pipeline.loading import build_recipe
from surg.pipeline.recipe import Recipe
from surg.pipeline.runner import Runner
from surg.pipeline.stage import Node
from surg.pipeline.workspace import Workspace
from surg.redact import without_credentials
from surg.training.device import Precision, best_precision
from surg.training.ranks import RankLostError

SECONDS_BETWEEN_REPORTS = 0.5


def start_runner(kind: type[Runner], broker: Any, shape: WorkerResources) -> Runner:
    torch.set_num_threads(max(shape.cpus, 1))
    device = torch.device("cpu")
    if shape.gpus and torch.cuda.is_available():
        from ray.train.torch import get_device

        torch.cuda.set_device(device := get_device())
    reported_at = 0.0

    def report(label: str, done: int, total: int) -> None:
        nonlocal reported_at
        if done >= total or time.monotonic() > reported_at + SECONDS_BETWEEN_REPORTS:
            reported_at = time.monotonic()
            broker.report.remote(label, done, total)

    def announce(node: Node) -> None:
        if not node.stage.light:
            broker.announce_stage_end.remote()

    return kind(workspace=Workspace(device, shape.gpus), report=report, on_computed=announce)


def serve(broker: Any, worker: int, shape: WorkerResources) -> None:
    runner = start_runner(Runner, broker, shape)
    runner.workers = 1
    precision, outcome = best_precision(runner.workspace.device), None
    while task := ray.get(broker.exchange.remote(worker, precision, outcome)):
        outcome = run_task(runner, task)
        if outcome.error and runner.workspace.device.type == "cuda":
            ray.get(broker.finish.remote(worker, outcome))
            torch.cuda.synchronize()  # a spoilt CUDA context raises here, and gets a new worker


def run_task(runner: Runner, task: Task) -> Outcome:
    """Never raises for a fault of the trial: such a fault would recur, and is not retried."""
    started = time.perf_counter()
    walk = PlanState(pruners={stage: Pruner(bars) for stage, bars in task.bars.items()})
    try:
        outcome = _advance(runner, task, walk)
    except BusyError:
        outcome = Outcome(waiting=True)
    except WorkerCountError as wanted:
        outcome = Outcome(handover=(wanted.key, wanted.workers))
    except PrunedError:
        outcome = Outcome(pruned=True)
    except RankLostError:
        raise
    except Exception as error:
        outcome = failed_outcome(error)
    if outcome.error:  # it may have run out of memory; the next trial starts clean
        runner.workspace.clear()
        gc.collect()
        torch.cuda.empty_cache()
    outcome.stages = {name: entry.key for name, entry in walk.entries.items()}
    outcome.stage_seconds = {name: entry.manifest.seconds for name, entry in walk.entries.items()}
    outcome.checks = {
        stage: pruner.checks for stage, pruner in walk.pruners.items() if pruner.checks
    }
    outcome.computed, outcome.precision = walk.computed, task.precision
    outcome.seconds = time.perf_counter() - started
    return outcome


def failed_outcome(error: Exception) -> Outcome:
    message = str(error).strip().partition("\n")[0]
    summary = (
        str(error)
        if isinstance(error, UserError | StoppedError)
        else f"{type(error).__name__}: {message}"
    )
    return Outcome(
        error=without_credentials(FULL_DISK if is_disk_full(error) else summary),
        traceback=without_credentials("".join(traceback.format_exception(error))),
        passing=type(error) is OSError or isinstance(error, ConnectionError | TimeoutError),
        fatal=is_disk_full(error) or isinstance(error, StoppedError),
    )


@lru_cache(maxsize=2)
def _dataset(dataset_id: str, home: str | None) -> Dataset:
    try:
        return dataset_by_id(dataset_id)
    except UserError as error:  # such as on a node that joined after the driver's check
        raise StoppedError(
            f"A worker on {socket.gethostname()} cannot read the dataset. On several nodes, set "
            f"SURG_STORAGE to a folder or bucket that all share. {error}"
        ) from error


def plan_task(task: Task) -> tuple[Recipe, Dataset, Plan]:
    recipe = build_recipe(task.pipeline, task.values)
    precision = recipe.resolve_precision(cast(Precision, task.precision))
    dataset = _dataset(task.dataset_id, os.environ.get("SURG_HOME"))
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


def _advance(runner: Runner, task: Task, walk: PlanState) -> Outcome:
    recipe, dataset, plan = plan_task(task)
    runner.advance(plan, walk)
    try:
        return _collect(runner, task, recipe, dataset, walk)
    except DamagedEntryError as error:  # in a file that no stage reads, so the runner missed it
        runner.cache.discard(error.entry)
        runner.advance(plan, walk)
        return _collect(runner, task, recipe, dataset, walk)


def _collect(
    runner: Runner, task: Task, recipe: Recipe, dataset: Dataset, walk: PlanState
) -> Outcome:
    metrics = {
        name: value for name, value in recipe.metrics(walk.entries).items() if math.isfinite(value)
    }
    if task.latency:
        metrics |= measure_latency(recipe, walk.entries, dataset, runner.workspace.device)
    if task.metric not in metrics:
        raise ArithmeticError(
            f"The objective {task.metric} is not a number. Is its class in the validation split?"
        )
    # The record keeps the counts, so that a verdict outlives the cache.
    tables = load_file(walk.entries["evaluate"].path(COUNTS_FILE))
    counts = VideoCounts.of(tables, dataset.classes, *recipe.old_and_new(dataset))
    return Outcome(metrics=metrics, counts=counts.pack())
