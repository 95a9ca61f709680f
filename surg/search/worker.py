"""A Ray Train worker's loop. It stays warm between trials, with its data, models and features."""

import errno
import gc
import math
import os
import time
import traceback
from functools import lru_cache
from typing import Any, cast

import ray
import torch

from surg.data.store import dataset_by_id
from surg.errors import UserError
from surg.pipeline.cache import BusyError
from surg.pipeline.config import build_recipe
from surg.pipeline.runner import Runner, Walk
from surg.search.outcome import Outcome, Task
from surg.training.device import Precision, best_precision

SECONDS_BETWEEN_REPORTS = 0.5

_dataset = lru_cache(maxsize=2)(dataset_by_id)


def serve(broker: Any, worker: int, threads: int, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    torch.set_num_threads(threads)
    reported_at = 0.0

    def report(label: str, done: int, total: int) -> None:
        nonlocal reported_at
        if done >= total or time.monotonic() > reported_at + SECONDS_BETWEEN_REPORTS:
            reported_at = time.monotonic()
            broker.report.remote(label, done, total)

    def announce(stage_is_light: bool) -> None:
        if not stage_is_light:
            broker.announce_stage_end.remote()

    runner = Runner(report=report, computed=lambda node: announce(node.stage.light))
    precision, outcome = best_precision(runner.workspace.device), None
    while task := ray.get(broker.exchange.remote(worker, precision, outcome)):
        outcome = perform(runner, task)


def perform(runner: Runner, task: Task) -> Outcome:
    """Never raises for a fault of the trial: such a fault would recur, and is not retried."""
    started, walk, outcome = time.perf_counter(), Walk(), Outcome(precision=task.precision)
    try:
        outcome.metrics = _advance(runner, task, walk)
    except BusyError:
        outcome.waiting = True
    except Exception as error:
        message = str(error).strip().partition("\n")[0]
        outcome.error = (
            str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {message}"
        )
        outcome.traceback = traceback.format_exc()
        outcome.fatal = _is_disk_full(error)
    if outcome.error:  # it may have run out of memory; the next trial starts clean
        runner.workspace.clear()
        gc.collect()
        torch.cuda.empty_cache()
    outcome.stages = {name: entry.key for name, entry in walk.entries.items()}
    outcome.computed, outcome.seconds = walk.computed, time.perf_counter() - started
    return outcome


def _advance(runner: Runner, task: Task, walk: Walk) -> dict[str, float]:
    recipe, dataset = build_recipe(task.pipeline, task.values), _dataset(task.dataset_id)
    precision = recipe.resolve_precision(cast(Precision, task.precision))
    runner.advance(recipe.full_plan(dataset, precision, diagnose=task.diagnose), walk)
    metrics = {
        name: value for name, value in recipe.metrics(walk.entries).items() if math.isfinite(value)
    }
    if task.metric not in metrics:
        raise ArithmeticError(
            f"The objective {task.metric} is not a number. Is its class in the validation split?"
        )
    return metrics


def _is_disk_full(error: Exception) -> bool:
    # safetensors and Arrow pass on the system's words, but not its number.
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))
