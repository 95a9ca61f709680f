"""The actor through which trials reach warm workers. It holds nothing that the study needs."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field

from surg.search.outcome import Outcome, Task

MOST_WORKER_LOSSES = 3  # per trial: one that kills every worker is the cause, not a victim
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
    demand: int  # tasks that have a worker, or wait for one
    served: set[int]  # workers that have ever asked for a task
    progress: list[tuple[str, int, int]]


class Broker:
    def __init__(self, precision: str | None, idle_seconds: float) -> None:
        self._precision, self._idle_seconds = precision, idle_seconds
        self._queue: list[_Request] = []
        self._assigned: dict[int, _Request] = {}
        self._served: set[int] = set()
        self._progress: dict[str, tuple[str, int, int]] = {}
        self._queued, self._stage_ended = asyncio.Event(), asyncio.Event()
        self._closed = False

    async def run(self, task: Task) -> Outcome:
        """Run a trial to its end. While it waits for a shared stage, it holds no worker."""
        computed: list[str] = []
        seconds, losses, patience = 0.0, 0, FIRST_WAIT_SECONDS
        while True:
            request, stage_ended = _Request(task), self._stage_ended
            self._queue.append(request)
            self._queued.set()
            try:
                outcome = await request.answer
            except WorkerLostError as error:
                if (losses := losses + 1) < MOST_WORKER_LOSSES:
                    continue
                outcome = Outcome(
                    error=f"Its worker died {losses} times; it may need more memory.",
                    traceback=str(error),
                )
            computed += [name for name in outcome.computed if name not in computed]
            seconds += outcome.seconds
            if not outcome.waiting:
                return outcome.model_copy(update={"computed": computed, "seconds": seconds})
            # A holder outside this sweep announces nothing, so ask again now and then.
            with suppress(TimeoutError):
                await asyncio.wait_for(stage_ended.wait(), patience)
            patience = min(2 * patience, LONGEST_WAIT_SECONDS)

    async def exchange(self, worker: int, precision: str, outcome: Outcome | None) -> Task | None:
        """Take a worker's last outcome, and give it a task; None releases it."""
        self._served.add(worker)
        self._precision = self._precision or precision
        if outcome is not None:
            self._assigned.pop(worker).answer.set_result(outcome)
            if not outcome.waiting:
                self.announce_stage_end()
        try:
            async with asyncio.timeout(self._idle_seconds):
                while not (self._queue or self._closed):
                    self._queued.clear()
                    await self._queued.wait()
        except TimeoutError:
            return None
        if self._closed or worker not in self._served:
            self._queued.set()
            return None
        request = self._assigned[worker] = self._queue.pop(0)
        return request.task.model_copy(
            update={"precision": request.task.precision or self._precision}
        )

    def announce_stage_end(self) -> None:
        self._stage_ended.set()
        self._stage_ended = asyncio.Event()

    def report(self, label: str, done: int, total: int) -> None:
        self._progress[label] = (label, done, total)

    def forget(self, worker: int, cause: str) -> None:
        """The worker's trainer has ended. Whatever it held goes to another."""
        self._served.discard(worker)
        if request := self._assigned.pop(worker, None):
            request.answer.set_exception(WorkerLostError(cause))
            self.announce_stage_end()

    def snapshot(self) -> Snapshot:
        progress, self._progress = list(self._progress.values()), {}
        return Snapshot(len(self._queue) + len(self._assigned), set(self._served), progress)

    def close(self) -> None:
        self._closed = True
        self._queued.set()
