"""Progress with time remaining: a bar in a terminal, plain lines in a job's log."""

import time
from collections.abc import Callable
from types import TracebackType
from typing import Self

import rich.progress
from rich.console import Console

# What is being done, how much of it is done, and out of how much.
ReportProgress = Callable[[str, int, int], None]

SECONDS_BETWEEN_LINES = 5.0

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def ignore_progress(label: str, done: int, total: int) -> None:
    """Show nothing. This is the default `ReportProgress`."""


def duration(seconds: float) -> str:
    """Format a time in seconds, minutes or hours."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


class Progress:
    """A `ReportProgress` that writes to standard error. Each label is a bar of its own."""

    def __init__(self) -> None:
        self._bars = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeRemainingColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not console.is_terminal,
        )
        self._tasks: dict[str, rich.progress.TaskID] = {}
        self._printed_at = time.monotonic()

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
            return
        is_line_due = time.monotonic() > self._printed_at + SECONDS_BETWEEN_LINES
        if is_line_due and not console.is_terminal:
            left = next(task.time_remaining for task in self._bars.tasks if task.id == task_id)
            estimate = "" if left is None else f", about {duration(left)} left"
            console.print(f"{label}: {done}/{total}{estimate}")
            self._printed_at = time.monotonic()
