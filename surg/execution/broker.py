"""The Ray actor that sends each trial to a warm worker, and holds it while a shared stage runs.

It keeps no state that the study needs, so losing it loses no finished trial.
"""

import asyncio
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from surg.execution.task import Outcome, Task, Validation

STEP_SECONDS = 1.0  # Tune can end a trial's actor only between steps
FIRST_WAIT_SECONDS = 0.5
MAX_WAIT_SECONDS = 120.0


@dataclass
class _Trial:
    task: Task
    outcome: Outcome = field(default_factory=Outcome)  # of all its attempts so far
    attempt: asyncio.Task[None] | None = None
    reply: asyncio.Future[Outcome] = field(default_factory=asyncio.Future)  # from its worker
    # A worker sets the first, and waits for the second: whether to stop the training.
    validation: asyncio.Future[Validation] = field(default_factory=asyncio.Future)
    decision: asyncio.Future[bool] = field(default_factory=asyncio.Future)
    awaits_decision: bool = False
    has_ended: bool = False  # in Tune
    transient_errors: int = 0

    @property
    def is_waiting(self) -> bool:
        return self.reply.done() and self.outcome.waiting_for is not None


@dataclass(frozen=True)
class Workload:
    """The work that is running or queued, from which the pool decides which workers to start."""

    single_tasks: int  # tasks that have a single worker, or wait for one
    group_sizes: list[int]  # of each worker group that is running or waited for
    waiting_trials: int  # for a shared stage
    started_workers: set[int]
    progress: list[tuple[str, int, int]]  # (label, done, total), reported since the last call
    refusal: str | None  # why a worker cannot run on its node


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
    """Matches trials with workers. Tune calls `step` and `end`, and workers ask for tasks.

    Args:
        precision: The sweep's precision. With None, the first worker's best one is used.
        idle_seconds: How long a single worker waits for a task before it is released.
    """

    def __init__(self, precision: str | None, idle_seconds: float) -> None:
        self._precision = precision
        self._idle_seconds = idle_seconds

        self._trials: dict[str, _Trial] = {}  # by Tune's id
        self._single_queue: deque[_Trial] = deque()
        self._group_queue: list[tuple[int, _Trial]] = []  # (group size, trial)
        self._group_sizes: dict[str, int] = {}  # by the key of the stage that needs the group
        self._handed_over: set[str | None] = set()  # those keys, while their stages are unfinished

        # These are by worker id.
        self._assigned: dict[int, _Trial] = {}
        self._idle: dict[int, asyncio.Future[Task | None]] = {}
        self._last_recipe: dict[int, dict[str, Any]] = {}  # every live single worker has an item
        self._stage_keys: dict[int, str] = {}  # of the heavy stages that are being computed
        self._started: set[int] = set()
        self._max_single_workers = float("inf")

        self._progress: dict[str, tuple[str, int, int]] = {}
        self._refusal: str | None = None
        self._closed = asyncio.Event()

    async def step(self, trial_id: str, task: Task) -> Validation | Outcome | None:
        """Run a trial to its next validation or its outcome, or return None after a second.

        A trial outlives its Tune actor, so a restarted actor finds the same work.
        """
        trial = self._trials.setdefault(trial_id, _Trial(task))
        if trial.awaits_decision:
            trial.awaits_decision = False
            trial.decision.set_result(False)
        attempt = trial.attempt = trial.attempt or asyncio.create_task(self._attempt(trial))
        events: list[asyncio.Future[Any]] = [attempt, trial.validation]
        await asyncio.wait(events, timeout=STEP_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if trial.validation.done():
            validation, trial.validation = trial.validation.result(), asyncio.Future()
            trial.awaits_decision = True
            return validation
        if not attempt.done():
            return None
        attempt.result()  # raises if the broker itself has a fault
        if trial.outcome.can_retry and trial.attempt is attempt:
            trial.attempt = None
        return trial.outcome

    async def end(self, trial_id: str, failed: bool = False) -> Outcome | None:
        """Forget a trial that Tune has ended, and return its outcome if it has one.

        If its training is still running, that stops at its current or its next validation.
        """
        trial = self._trials.pop(trial_id, None)
        if trial is None:
            return None
        trial.has_ended = True
        if not trial.decision.done():
            trial.decision.set_result(True)
        if trial.attempt and trial.awaits_decision and not failed:
            await trial.attempt
            return trial.outcome.model_copy(update={"pruned": True, "error": None})
        is_running = trial.attempt and not trial.attempt.done()
        return None if is_running else trial.outcome

    async def _attempt(self, trial: _Trial) -> None:
        """Pass a trial from worker to worker until it ends. While it waits, it holds none."""
        if trial.outcome.transient:  # give the storage or the network time to come back
            await asyncio.sleep(3**trial.transient_errors)
            trial.transient_errors += 1
        handover = None
        wait_seconds = FIRST_WAIT_SECONDS
        while True:
            outcome = await self._run_on_worker(trial, handover)
            trial.outcome = outcome.including(trial.outcome)
            handover = outcome.handover
            if outcome.waiting_for and self._is_computing(outcome.waiting_for):
                while self._is_computing(outcome.waiting_for):
                    await asyncio.sleep(0.05)
            elif outcome.waiting_for:  # a process outside this sweep has it, or one that was lost
                await asyncio.sleep(wait_seconds)
                wait_seconds = min(1.5 * wait_seconds, MAX_WAIT_SECONDS)
            elif handover is None:
                return

    def _is_computing(self, stage_key: str) -> bool:
        return stage_key in self._stage_keys.values() or stage_key in self._handed_over

    async def _run_on_worker(self, trial: _Trial, handover: tuple[str, int] | None) -> Outcome:
        """Queue a trial for a single worker, or for the worker group that `handover` asks for."""
        stage_key, size = handover or ("", 1)
        if size > 1 and stage_key in self._group_sizes:  # another trial has a group for this stage
            return Outcome(waiting_for=stage_key)
        trial.reply = asyncio.Future()
        if size == 1:
            self._single_queue.append(trial)
            self._dispatch()
            return await trial.reply
        self._group_sizes[stage_key] = size
        self._handed_over.add(stage_key)
        self._group_queue.append((size, trial))
        try:
            return await trial.reply
        finally:
            del self._group_sizes[stage_key]
            self._handed_over.discard(stage_key)

    def _dispatch(self) -> None:
        """Give each queued trial to the idle worker most likely to hold its features."""
        while self._idle and len(self._last_recipe) > self._max_single_workers:
            self._release(next(iter(self._idle)))
        while self._single_queue and self._idle:
            trial = self._single_queue.popleft()
            values = trial.task.values
            worker_id = max(
                self._idle, key=lambda idle: count_shared_settings(self._last_recipe[idle], values)
            )
            self._last_recipe[worker_id] = values
            self._idle.pop(worker_id).set_result(self._assign(worker_id, trial))

    def _assign(self, worker_id: int, trial: _Trial) -> Task:
        """Record who runs the trial, and return its task with the precision filled in."""
        self._assigned[worker_id] = trial
        precision = trial.task.precision or self._precision
        return trial.task.model_copy(update={"precision": precision})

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
        for index, (wanted_size, trial) in enumerate(self._group_queue):
            if wanted_size == size:
                del self._group_queue[index]
                return self._assign(worker_id, trial)
        return None

    async def should_stop(self, worker_id: int, validation: Validation) -> bool:
        """Pass a worker's validation to Tune, and return whether its scheduler stops the trial."""
        trial = self._assigned[worker_id]
        if trial.has_ended:
            return True
        trial.decision = asyncio.Future()
        trial.validation.set_result(validation)
        return await trial.decision

    def start_stage(self, worker_id: int, stage_key: str) -> None:
        if worker_id in self._assigned:
            self._stage_keys[worker_id] = stage_key

    def end_stage(self, worker_id: int) -> None:
        self._handed_over.discard(self._stage_keys.pop(worker_id, None))

    def report_checkpoint(self, worker_id: int) -> None:
        if trial := self._assigned.get(worker_id):
            trial.outcome.has_checkpoint = True

    def report_progress(self, label: str, done: int, total: int) -> None:
        self._progress[label] = (label, done, total)

    def report_refusal(self, reason: str) -> None:
        self._refusal = reason

    def finish(self, worker_id: int, outcome: Outcome) -> None:
        """Pass a worker's outcome to its trial. Of a group's ranks, only the first call counts."""
        self.end_stage(worker_id)
        if trial := self._assigned.pop(worker_id, None):
            trial.reply.set_result(outcome)

    def remove_worker(self, worker_id: int, cause: str) -> bool:
        """Drop a worker whose trainer has ended. Return False if no worker has managed to start."""
        self._release(worker_id)
        self.finish(worker_id, Outcome(worker_lost=True, traceback=cause))
        return worker_id in self._started or bool(self._last_recipe)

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
            waiting_trials=sum(trial.is_waiting for trial in self._trials.values()),
            started_workers=self._started,
            progress=progress,
            refusal=self._refusal,
        )

    def close(self) -> None:
        self._closed.set()

    async def wait_until_closed(self) -> None:
        await self._closed.wait()
