"""Estimates each stage's time and disk use, by timing a few updates in a scratch cache."""

import math
import shutil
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
from surg.engine.shared_files import SharedFiles
from surg.engine.stage import Plan
from surg.pipeline.runner import Runner
from surg.training.schedule import Schedule

TIMED_UPDATES = 8
TIMED_FILES = 16  # after the first; a GPU computes this many frames' features at once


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


class _FilesTimed(Exception):
    """Stops a stage that has written enough shared files to tell its speed."""


class _SampledFiles(SharedFiles):
    """Lets a stage compute only a few of its shared files, such as frames' features.

    The stage is then stopped. When it runs again, one of those files stands in for each missing
    one, which is enough to time the later stages.
    """

    def __init__(self, folder: Path, real_files: SharedFiles) -> None:
        super().__init__(folder)
        self._real_files = real_files
        self._stand_in = folder / "stand-in"
        self._added_at: list[float] = []
        self._skipped: set[str] = set()
        self.existing: set[str] = set()  # the names of those that the real cache has

    def reuse(self, output: Path) -> bool:
        if real := next(self._real_files.versions(output.name), None):
            output.symlink_to(real)
            self.existing.add(output.name)
        elif self._stand_in.exists():
            output.symlink_to(self._stand_in)
            self._skipped.add(output.name)
        return output.is_symlink()

    def add(self, output: Path) -> None:
        self._added_at.append(time.perf_counter())
        if len(self._added_at) > TIMED_FILES:
            self._stand_in.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(output, self._stand_in)
            raise _FilesTimed

    def seconds_of_skipped_files(self) -> float:
        if not self._skipped:
            return 0.0
        seconds_each = (self._added_at[-1] - self._added_at[0]) / TIMED_FILES
        return len(self._skipped) * seconds_each


class _ScratchCache(StageCache):
    """Reads the real cache too, but writes neither to that nor to shared storage."""

    def __init__(self, root: Path, real_cache: StageCache) -> None:
        super().__init__(root)
        self.storage = None
        self._real_cache = real_cache
        self._sampled_files: dict[str | None, _SampledFiles] = {}  # by key

    def find(self, key: str) -> CacheEntry | None:
        return super().find(key) or self._real_cache.find(key)

    def shared_files(self, key_without_parents: str, key: str | None = None) -> _SampledFiles:
        real_files = self._real_cache.shared_files(key_without_parents)
        sampled = _SampledFiles(self.root / f"sampled-{key}", real_files)
        return self._sampled_files.setdefault(key, sampled)

    def free_bytes(self) -> float:
        return math.inf  # a sweep that is too large for the disk still gets its estimate


class CostEstimator:
    """Collects the costs of stages, for at most `seconds` in all."""

    def __init__(self, real_cache: StageCache, scratch: Path, seconds: float) -> None:
        self._real_cache = real_cache
        self._deadline = time.monotonic() + seconds
        self._scratch_cache = _ScratchCache(scratch, real_cache)
        self.runner = Runner(self._scratch_cache, report=self._on_progress)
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
            try:
                state = self.runner.run(short_plan)
            except _FilesTimed:
                state = self.runner.run(short_plan)

            entry = state.entries[node.name]
            cache = self._real_cache if is_cached else self.runner.cache
            files = self._scratch_cache.shared_files(node.key({}), entry.key)
            skipped_seconds = self._seconds_of_skipped_updates(full_updates)
            skipped_seconds += files.seconds_of_skipped_files()
            cost = StageCost(
                seconds=entry.manifest.seconds + skipped_seconds,
                bytes=_stored_bytes(cache, entry, except_for=files.existing),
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


def _stored_bytes(cache: StageCache, entry: CacheEntry, except_for: set[str]) -> int:
    """Return the size of an entry's files. Those that MLflow stores too are counted twice."""
    manifest = entry.manifest
    total = 0
    for name in manifest.files.keys() - except_for:
        path = cache.root / entry.key / manifest.attempt / name
        if path.exists():
            is_in_mlflow = name in manifest.checkpoints or name not in entry.outputs
            copies = 2 if is_in_mlflow else 1
            total += copies * path.stat().st_size
    return total
