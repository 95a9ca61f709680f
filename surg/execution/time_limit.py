"""Stops a trial within seconds if, at its present speed, it cannot finish in the time left."""

import time

from surg.engine.pruner import PrunedError
from surg.execution.task import TimeLimit

MIN_TIMED_SECONDS = 3.0  # of a stage, before its speed is trusted
MARGIN = 1.2  # for the scoring that follows a training


class TooSlowError(PrunedError):
    """The trial would not finish within its sweep's time."""


class SpeedCheck:
    """Follows the progress reports of one task."""

    def __init__(self, limit: TimeLimit) -> None:
        self._limit = limit
        self._deadline = time.monotonic() + limit.seconds
        self.start_stage(is_shared=True)

    def start_stage(self, *, is_shared: bool) -> None:
        """Start timing a stage. A shared one is computed once for all of a trial's folds."""
        self._is_shared = is_shared
        self._label: str | None = None

    def check(self, label: str, done: int, total: int) -> None:
        """Raise TooSlowError if the work that is left would end after the deadline."""
        now = time.monotonic()
        if label != self._label or done <= self._first_done:
            self._label = label
            self._first_done: int = done
            self._first_time = now
            return
        if now < self._first_time + MIN_TIMED_SECONDS:
            return
        seconds_each = (now - self._first_time) / (done - self._first_done)
        needed = seconds_each * (total - done)
        if self._is_shared:
            needed += self._limit.fold_seconds
        else:
            needed += seconds_each * total * (self._limit.rounds - 1)
        if now + MARGIN * needed > self._deadline:
            raise TooSlowError
