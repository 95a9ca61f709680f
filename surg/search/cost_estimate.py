"""Estimates each stage's time and disk use, by timing a few updates in a scratch cache."""

import time
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, Literal

from pydantic import BaseModel

from surg.engine.cache import StageCache
from surg.engine.entry import CacheEntry
from surg.engine.runner import PlanState
from surg.engine.stage import Plan
from surg.pipeline.runner import Runner
from surg.training.schedule import Schedule

TIMED_UPDATES = 8


@dataclass(frozen=True)
class StageCost:
    seconds: float
    bytes: int  # in the cache and in MLflow together
    known_by: Literal["cache", "estimate"]


class _OutOfTimeError(Exception):
    pass


class _TrainingStarted(Exception):
    """Stops a training as soon as it reports its number of updates."""

    def __init__(self, updates: int) -> None:
        self.updates = updates


class _ScratchCache(StageCache):
    """Reads the real cache too, but writes neither to that nor to shared storage."""

    def __init__(self, root: Path, real_cache: StageCache) -> None:
        super().__init__(root)
        self.storage = None
        self._real_cache = real_cache

    def find(self, key: str) -> CacheEntry | None:
        return super().find(key) or self._real_cache.find(key)


class CostEstimator:
    """Collects the costs of stages, for at most `seconds` in all."""

    def __init__(self, real_cache: StageCache, scratch: Path, seconds: float) -> None:
        self._real_cache = real_cache
        self._deadline = time.monotonic() + seconds
        self.runner = Runner(_ScratchCache(scratch, real_cache), report=self._on_progress)
        self.costs: dict[str, StageCost] = {}  # by node name
        self._timed_node: str | None = None
        self._update_times: list[float] = []

    def measure(self, plan: Plan) -> None:
        """Add the plan's stages to `costs`, as far as the time allows."""
        try:
            self._measure(plan)
        except _OutOfTimeError:
            return

    def _measure(self, plan: Plan) -> None:
        short_plan: Plan = []
        state = PlanState()
        for node in plan:
            is_cached = self._real_cache.find(node.key(node.parent_entries(state.entries)))
            full_updates = 0
            if not is_cached:
                short_stage = _shorten_schedules(node.stage)
                if short_stage != node.stage:
                    full_updates = self._count_updates([*short_plan, node])
                    node = replace(node, stage=short_stage)
                self._check_deadline()
            short_plan.append(node)
            self._timed_node = node.name if full_updates else None
            self._update_times = []
            state = self.runner.run(short_plan)

            entry = state.entries[node.name]
            cache = self._real_cache if is_cached else self.runner.cache
            cost = StageCost(
                seconds=entry.manifest.seconds + self._seconds_of_skipped_updates(full_updates),
                bytes=_stored_bytes(cache, entry),
                known_by="cache" if is_cached else "estimate",
            )
            self.costs.setdefault(node.name, cost)

    def _count_updates(self, plan: Plan) -> int:
        """Return the number of updates of the plan's last stage.

        It depends on the samples, so the training is started, and stopped at its first report.
        """

        def stop_at_first_report(label: str, done: int, total: int) -> None:
            self._check_deadline()
            if label == plan[-1].name:
                raise _TrainingStarted(total)

        try:
            Runner(self.runner.cache, self.runner.workspace, stop_at_first_report).run(plan)
        except _TrainingStarted as started:
            return started.updates
        return 0

    def _seconds_of_skipped_updates(self, full_updates: int) -> float:
        durations = [later - earlier for earlier, later in pairwise(self._update_times)] or [0.0]
        skipped_updates = max(full_updates - len(durations), 0)
        return skipped_updates * median(durations)

    def _on_progress(self, label: str, done: int, total: int) -> None:
        self._check_deadline()
        if label == self._timed_node:
            self._update_times.append(time.perf_counter())

    def _check_deadline(self) -> None:
        if time.monotonic() > self._deadline:
            raise _OutOfTimeError


def _shorten_schedules(settings: Any) -> Any:
    """Return a copy of the settings in which each schedule has at most TIMED_UPDATES updates."""
    if isinstance(settings, Schedule):
        updates = min(TIMED_UPDATES, settings.max_updates or TIMED_UPDATES)
        # Without epochs, no validation falls between the timed updates.
        return settings.model_copy(
            update={"epochs": 0, "min_updates": updates, "max_updates": updates}
        )
    if isinstance(settings, BaseModel):
        fields = {name: _shorten_schedules(value) for name, value in settings}
        return settings.model_copy(update=fields)
    return settings


def _stored_bytes(cache: StageCache, entry: CacheEntry) -> int:
    """Return the size of an entry's files. Those that MLflow stores too are counted twice."""
    manifest = entry.manifest
    total = 0
    for name in manifest.files:
        path = cache.root / entry.key / manifest.attempt / name
        if path.exists():
            is_in_mlflow = name in manifest.checkpoints or name not in entry.outputs
            copies = 2 if is_in_mlflow else 1
            total += copies * path.stat().st_size
    return total
