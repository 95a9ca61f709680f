"""The actor through which trials reach warm workers. It holds nothing that the study needs."""

import asyncio
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from surg.execution.task import Outcome, Task

MOST_WORKER_LOSSES = 5  # per trial: one that kills every worker is the cause, not a victim
MOST_PASSING_FAULTS = 8  # which, as the waits double, take about a minute
SECONDS_FOR_NEXT_ACTOR = 10.0
FIRST_WAIT_SECONDS = 0.5
LONGEST_WAIT_SECONDS = 120.0


class WorkerLostError(Exception):
    pass


@dataclass
class _Request:
    task: Task
    answer: asyncio.Future[Outcome] = field(default_factory=asyncio.Future)


@dataclass(frozen=True)
class Snapshot:
    single: int  # tasks that have a single worker, or wait for one
    gangs: list[int]  # the size of each gang that is at work, or waited for
    progress: list[tuple[str, int, int]]


def shared_prefix(first: dict[str, Any], second: dict[str, Any]) -> int:
    """Recipes list their settings in stage order, so a longer run means more shared stages."""
    pairs = zip(first.items(), second.items(), strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


class Broker:
    def __init__(self, precision: str | None, idle_seconds: float, company: int = 1) -> None:
        self._absent, self._last_arrival = company, 0.0
        self._precision, self._idle_seconds = precision, idle_seconds
        self._queue: deque[_Request] = deque()
        self._gang_queue: list[tuple[int, _Request]] = []
        self._gangs: dict[str, int] = {}  # the key of the stage that each was called for → size
        self._assigned: dict[int, _Request] = {}
        self._idle: dict[int, asyncio.Future[Task | None]] = {}
        self._warm: dict[int, dict[str, Any]] = {}  # single worker → the recipe that it ran last
        self._started: set[int] = set()
        self._limit = float("inf")
        self._progress: dict[str, tuple[str, int, int]] = {}
        self._stage_ended, self._closed = asyncio.Event(), asyncio.Event()

    async def run(self, task: Task) -> Outcome:
        """Run a trial to its end. While it waits for a shared stage, it holds no worker."""
        self._absent, self._last_arrival = self._absent - 1, time.monotonic()
        outcome = await self._see_through(task)
        # Tune gives a freed actor to a trial whose own is still starting, and kills that one. With
        # short trials most would never start, so the first results wait until all have.
        while self._absent > 0 and time.monotonic() < self._last_arrival + SECONDS_FOR_NEXT_ACTOR:
            await asyncio.sleep(0.05)
        self._absent = 0
        return outcome

    async def _see_through(self, task: Task) -> Outcome:
        total, handover = Outcome(), None
        losses, stumbles, patience = 0, 0, FIRST_WAIT_SECONDS
        while True:
            stage_ended = self._stage_ended
            try:
                outcome = await self._attempt(task, handover)
            except WorkerLostError as error:
                message = (
                    f"Its worker died {(losses := losses + 1)} times; it may need more memory."
                )
                outcome = Outcome(error=message, traceback=str(error))
                if losses < MOST_WORKER_LOSSES:
                    handover = None
                    continue
            if outcome.passing and not outcome.fatal:
                # If it lasts, the sweep stops: a trial marked as failed would never run again.
                outcome.fatal = (stumbles := stumbles + 1) >= MOST_PASSING_FAULTS
                outcome.waiting = not outcome.fatal
            total, handover = outcome.after(total), outcome.handover
            if outcome.waiting:
                # A holder outside this sweep announces nothing, so ask again now and then.
                with suppress(TimeoutError):
                    await asyncio.wait_for(stage_ended.wait(), patience)
                patience = min(2 * patience, LONGEST_WAIT_SECONDS)
            elif handover is None:
                return total

    async def _attempt(self, task: Task, handover: tuple[str, int] | None) -> Outcome:
        request = _Request(task)
        if handover is None or handover[1] == 1:
            self._queue.append(request)
            self._match()
            return await request.answer
        key, size = handover
        if key in self._gangs:
            return Outcome(waiting=True)
        self._gangs[key] = size
        self._gang_queue.append((size, request))
        try:
            return await request.answer
        finally:
            del self._gangs[key]

    def _match(self) -> None:
        """Give each task to the idle worker most likely to hold its features."""
        while self._idle and len(self._warm) > self._limit:
            self._release(next(iter(self._idle)))
        while self._queue and self._idle:
            request = self._queue.popleft()
            values = request.task.values
            worker = max(self._idle, key=lambda idle: shared_prefix(self._warm[idle], values))
            self._warm[worker] = values
            self._idle.pop(worker).set_result(self._assign(worker, request))

    def _assign(self, worker: int, request: _Request) -> Task:
        self._assigned[worker] = request
        precision = request.task.precision or self._precision
        return request.task.model_copy(update={"precision": precision})

    def _release(self, worker: int) -> None:
        self._warm.pop(worker, None)
        if waiting := self._idle.pop(worker, None):
            waiting.set_result(None)

    async def exchange(self, worker: int, precision: str, outcome: Outcome | None) -> Task | None:
        """Take a single worker's last outcome, and give it a task; None releases it."""
        self._precision = self._precision or precision
        self._started.add(worker)
        if outcome is not None:
            self.finish(worker, outcome)
        self._warm.setdefault(worker, {})
        given = self._idle[worker] = asyncio.Future()
        self._match()
        await asyncio.wait([given], timeout=self._idle_seconds)
        if not given.done():
            self._release(worker)
        return given.result()

    def gang_task(self, worker: int, size: int) -> Task | None:
        self._started.add(worker)
        for place, (wanted, request) in enumerate(self._gang_queue):
            if wanted == size:
                del self._gang_queue[place]
                return self._assign(worker, request)
        return None

    def finish(self, worker: int, outcome: Outcome) -> None:
        """Of a gang's ranks, the first to tell is heard."""
        if request := self._assigned.pop(worker, None):
            request.answer.set_result(outcome)
            if (outcome.computed or outcome.error or outcome.pruned) and not outcome.passing:
                self.announce_stage_end()

    def announce_stage_end(self) -> None:
        self._stage_ended.set()
        self._stage_ended = asyncio.Event()

    def report(self, label: str, done: int, total: int) -> None:
        self._progress[label] = (label, done, total)

    def forget(self, worker: int, cause: str) -> bool:
        """Its trainer has ended, so whatever it held goes to another. Whether it ever started."""
        self._release(worker)
        if request := self._assigned.pop(worker, None):
            request.answer.set_exception(WorkerLostError(cause))
            self.announce_stage_end()
        return worker in self._started

    def limit(self, single_workers: int) -> None:
        """Release single workers beyond this number as they fall idle."""
        self._limit = single_workers
        self._match()

    def snapshot(self) -> Snapshot:
        progress, self._progress = list(self._progress.values()), {}
        at_work = sum(worker in self._warm for worker in self._assigned)
        return Snapshot(len(self._queue) + at_work, list(self._gangs.values()), progress)

    def close(self) -> None:
        self._closed.set()

    async def until_closed(self) -> None:
        await self._closed.wait()
