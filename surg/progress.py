"""Progress with time remaining: a bar in a terminal, plain lines in a job's log."""

import time
from collections.abc import Callable
from types import TracebackType
from typing import Self

from rich import progress as bars
from rich.console import Console

# What is being done, how much of it is done, and out of how much.
ReportProgress = Callable[[str, int, int], None]

SECONDS_BETWEEN_LINES = 5.0

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def ignore_progress(label: str, done: int, total: int) -> None:
    """The `ReportProgress` of callers that show nothing."""


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


class Progress:
    """A `ReportProgress` that writes to standard error. Each label is a bar of its own."""

    def __init__(self) -> None:
        self._bars = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not console.is_terminal,
        )
        self._tasks: dict[str, bars.TaskID] = {}
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        if console.is_terminal:
            self._bars.start()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if console.is_terminal:
            self._bars.stop()

    def __call__(self, label: str, done: int, total: int) -> None:
        if label not in self._tasks:
            self._tasks[label] = self._bars.add_task(label, total=total, completed=done)
        task_id = self._tasks[label]
        self._bars.update(task_id, completed=done, total=total)
        if done >= total:
            self._bars.remove_task(self._tasks.pop(label))
        elif not console.is_terminal and time.monotonic() > self._last_line + SECONDS_BETWEEN_LINES:
            left = next(task.time_remaining for task in self._bars.tasks if task.id == task_id)
            estimate = "" if left is None else f", about {duration(left)} left"
            console.print(f"{label}: {done}/{total}{estimate}")
            self._last_line = time.monotonic()
