"""The Ray actor that queues trials' tasks and assigns them to warm workers.

It holds no state that the study needs, so losing it loses no finished trial.
"""

import asyncio
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from surg.digests import json_digest
from surg.execution.task import Outcome, Task

MAX_WORKER_LOSSES = 5  # per trial; a trial that kills this many workers is itself the cause
MAX_TRANSIENT_ERRORS = 8  # per trial; as the waits double, these take about a minute
ACTOR_START_SECONDS = 10.0  # how long to wait for the next of Tune's trial actors
FIRST_WAIT_SECONDS = 0.5
MAX_WAIT_SECONDS = 120.0


class WorkerLostError(Exception):
    """The worker that was running a task has died."""


@dataclass
class _Request:
    task: Task
    outcome: asyncio.Future[Outcome] = field(default_factory=asyncio.Future)


@dataclass(frozen=True)
class Workload:
    """The work that is running or queued, from which the pool decides which workers to start."""

    single_tasks: int  # tasks that have a single worker, or wait for one
    group_sizes: list[int]  # of each worker group that is running or waited for
    progress: list[tuple[str, int, int]]  # (label, done, total), reported since the last call


def count_shared_settings(first: dict[str, Any], second: dict[str, Any]) -> int:
    """Count the leading settings that two recipes share.

    Recipes list their settings in stage order, so a higher count means more shared stages.
    """
    count = 0
    for first_item, second_item in zip(first.items(), second.items(), strict=False):
        if first_item != second_item:
            break
        count += 1
    return count


class Broker:
    """Matches trials with workers. Trials call `run`, and workers ask it for tasks.

    Args:
        precision: The sweep's precision. With None, the first worker's best one is used.
        idle_seconds: How long a single worker waits for a task before it is released.
        concurrency: How many trial actors Tune will start.
    """

    def __init__(self, precision: str | None, idle_seconds: float, concurrency: int = 1) -> None:
        self._precision = precision
        self._idle_seconds = idle_seconds
        self._actors_to_start = concurrency
        self._last_actor_started_at = 0.0

        self._runs: dict[str, asyncio.Task[Outcome]] = {}
        self._single_queue: deque[_Request] = deque()
        self._group_queue: list[tuple[int, _Request]] = []  # (group size, request)
        self._group_sizes: dict[str, int] = {}  # by the key of the stage that needs the group

        # These are by worker id. A worker group has one id.
        self._assigned: dict[int, _Request] = {}
        self._idle: dict[int, asyncio.Future[Task | None]] = {}
        self._last_recipe: dict[int, dict[str, Any]] = {}  # every live single worker has an item
        self._started: set[int] = set()
        self._max_single_workers = float("inf")

        self._progress: dict[str, tuple[str, int, int]] = {}
        self._stage_ended = asyncio.Event()
        self._closed = asyncio.Event()

    async def run(self, task: Task) -> Outcome:
        """Run a trial to its end. While it waits for a shared stage, it holds no worker."""
        self._actors_to_start -= 1
        self._last_actor_started_at = time.monotonic()
        # If Tune loses a trial's actor, its work goes on here. The new actor gets that outcome.
        key = json_digest([task.number, task.values])  # reruns use the numbers again
        if not (task.requeued and key in self._runs):
            self._runs[key] = asyncio.create_task(self._run_with_retries(task))
        outcome = await asyncio.shield(self._runs[key])
        await self._wait_for_trial_actors()
        return outcome

    async def _wait_for_trial_actors(self) -> None:
        """Hold back the first results until all of Tune's trial actors have started.

        Tune gives a freed actor to a trial whose own is still starting, and kills that one. With
        short trials, most actors would never start.
        """
        while (
            self._actors_to_start > 0
            and time.monotonic() < self._last_actor_started_at + ACTOR_START_SECONDS
        ):
            await asyncio.sleep(0.05)
        self._actors_to_start = 0

    async def _run_with_retries(self, task: Task) -> Outcome:
        """Repeat attempts until the trial ends, and return their combined outcome."""
        combined = Outcome()
        handover = None
        worker_losses = 0
        transient_errors = 0
        wait_seconds = FIRST_WAIT_SECONDS
        while True:
            stage_ended = self._stage_ended  # taken now, so that no announcement is missed
            try:
                outcome = await self._attempt(task, handover)
            except WorkerLostError as error:
                worker_losses += 1
                if worker_losses < MAX_WORKER_LOSSES:
                    handover = None
                    continue
                message = f"Its worker died {worker_losses} times; it may need more memory."
                outcome = Outcome(error=message, traceback=str(error))

            if outcome.transient and not outcome.fatal:
                # If it lasts, the sweep stops: a trial marked as failed would never run again.
                transient_errors += 1
                outcome.fatal = transient_errors >= MAX_TRANSIENT_ERRORS
                outcome.waiting = not outcome.fatal

            combined = outcome.including(combined)
            handover = outcome.handover
            if outcome.waiting:
                # A lease holder outside this sweep announces nothing, so also retry on a timer.
                with suppress(TimeoutError):
                    await asyncio.wait_for(stage_ended.wait(), wait_seconds)
                wait_seconds = min(2 * wait_seconds, MAX_WAIT_SECONDS)
            elif handover is None:
                return combined

    async def _attempt(self, task: Task, handover: tuple[str, int] | None) -> Outcome:
        """Queue the task for a single worker, or for the worker group that `handover` asks for."""
        request = _Request(task)
        stage_key, size = handover or ("", 1)
        if size == 1:
            self._single_queue.append(request)
            self._dispatch()
            return await request.outcome
        if stage_key in self._group_sizes:  # another trial already has a group for this stage
            return Outcome(waiting=True)
        self._group_sizes[stage_key] = size
        self._group_queue.append((size, request))
        try:
            return await request.outcome
        finally:
            del self._group_sizes[stage_key]

    def _dispatch(self) -> None:
        """Give each queued task to the idle worker most likely to hold its features."""
        while self._idle and len(self._last_recipe) > self._max_single_workers:
            self._release(next(iter(self._idle)))
        while self._single_queue and self._idle:
            request = self._single_queue.popleft()
            values = request.task.values
            worker_id = max(
                self._idle, key=lambda idle: count_shared_settings(self._last_recipe[idle], values)
            )
            self._last_recipe[worker_id] = values
            task = self._assign(worker_id, request)
            self._idle.pop(worker_id).set_result(task)

    def _assign(self, worker_id: int, request: _Request) -> Task:
        """Record who runs the request, and return its task with the precision filled in."""
        self._assigned[worker_id] = request
        precision = request.task.precision or self._precision
        return request.task.model_copy(update={"precision": precision})

    def _release(self, worker_id: int) -> None:
        self._last_recipe.pop(worker_id, None)
        if next_task := self._idle.pop(worker_id, None):
            next_task.set_result(None)

    async def exchange(
        self, worker_id: int, precision: str, last_outcome: Outcome | None
    ) -> Task | None:
        """Take a single worker's last outcome, and return its next task. None tells it to exit."""
        self._precision = self._precision or precision
        self._started.add(worker_id)
        if last_outcome is not None:
            self.finish(worker_id, last_outcome)
        self._last_recipe.setdefault(worker_id, {})
        next_task: asyncio.Future[Task | None] = asyncio.Future()
        self._idle[worker_id] = next_task
        self._dispatch()
        await asyncio.wait([next_task], timeout=self._idle_seconds)
        if not next_task.done():
            self._release(worker_id)
        return next_task.result()

    def request_group_task(self, worker_id: int, size: int) -> Task | None:
        """Return a task that waits for a worker group of this size, if there is one."""
        self._started.add(worker_id)
        for index, (wanted_size, request) in enumerate(self._group_queue):
            if wanted_size == size:
                del self._group_queue[index]
                return self._assign(worker_id, request)
        return None

    def finish(self, worker_id: int, outcome: Outcome) -> None:
        """Pass a worker's outcome to its trial. Of a group's ranks, only the first call counts."""
        if request := self._assigned.pop(worker_id, None):
            request.outcome.set_result(outcome)
            if (outcome.computed or outcome.error or outcome.pruned) and not outcome.transient:
                self.announce_stage_end()

    def announce_stage_end(self) -> None:
        """Wake the trials that wait for a shared stage."""
        self._stage_ended.set()
        self._stage_ended = asyncio.Event()

    def report_progress(self, label: str, done: int, total: int) -> None:
        self._progress[label] = (label, done, total)

    def remove_worker(self, worker_id: int, cause: str) -> bool:
        """Drop a worker whose trainer has ended, and return whether it had ever started.

        If it held a task, that task is retried on another worker.
        """
        self._release(worker_id)
        if request := self._assigned.pop(worker_id, None):
            request.outcome.set_exception(WorkerLostError(cause))
            self.announce_stage_end()
        return worker_id in self._started

    def limit_single_workers(self, count: int) -> None:
        """Release the single workers beyond this number as they become idle."""
        self._max_single_workers = count
        self._dispatch()

    def workload(self) -> Workload:
        """Return the current work, and hand over the progress reports."""
        progress = list(self._progress.values())
        self._progress = {}
        busy_single_workers = sum(worker_id in self._last_recipe for worker_id in self._assigned)
        return Workload(
            single_tasks=len(self._single_queue) + busy_single_workers,
            group_sizes=list(self._group_sizes.values()),
            progress=progress,
        )

    def close(self) -> None:
        self._closed.set()

    async def wait_until_closed(self) -> None:
        await self._closed.wait()
