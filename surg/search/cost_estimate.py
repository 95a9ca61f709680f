"""What a stage will cost, from a short run in a scratch cache: a few updates stand for them all."""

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

UPDATES_TIMED = 8


@dataclass(frozen=True)
class Cost:
    seconds: float
    bytes: int  # in the cache, and in MLflow
    known_by: Literal["cache", "rehearsal"]


class _Stop(Exception):
    pass


class _Scratch(StageCache):
    """It reads the real cache, and writes to neither that nor shared storage."""

    def __init__(self, root: Path, real: StageCache) -> None:
        super().__init__(root)
        self.storage, self._real = None, real

    def find(self, key: str) -> CacheEntry | None:
        return super().find(key) or self._real.find(key)


class CostEstimator:
    def __init__(self, real: StageCache, scratch: Path, seconds: float) -> None:
        self._real, self._deadline = real, time.monotonic() + seconds
        self.runner = Runner(_Scratch(scratch, real), report=self._hear)
        self.costs: dict[str, Cost] = {}  # by the stage's name
        self._label, self._updates, self._times = "", 0, list[float]()

    def measure(self, plan: Plan) -> None:
        """Stages that the time does not reach stay unknown."""
        done: Plan = []
        walk = PlanState()
        for node in plan:
            key = node.key(node.parent_entries(walk.entries))
            cached, self._updates, self._times = self._real.find(key), 0, []
            try:
                if not cached and (short := _shortened(node.stage)) != node.stage:
                    self._count_updates([*done, node])
                    node = replace(node, stage=short)
                done.append(node)
                self._label = node.name
                if not cached:
                    self._hear("", 0, 0)
                walk = self.runner.run(done)
            except _Stop:
                return
            entry = walk.entries[node.name]
            gaps = [later - earlier for earlier, later in pairwise(self._times)] or [0.0]
            seconds = entry.manifest.seconds + max(self._updates - len(gaps), 0) * median(gaps)
            root = (self._real if cached else self.runner.cache).root
            cost = Cost(seconds, _bytes(root, entry), "cache" if cached else "rehearsal")
            self.costs.setdefault(node.name, cost)

    def _count_updates(self, plan: Plan) -> None:
        """Their number depends on the samples, so start the training and stop it at once."""

        def hear(label: str, done: int, total: int) -> None:
            self._hear("", done, total)
            if label == plan[-1].name:
                self._updates = total
                raise _Stop

        try:
            Runner(self.runner.cache, self.runner.workspace, hear).run(plan)
        except _Stop:
            if not self._updates:
                raise

    def _hear(self, label: str, done: int, total: int) -> None:
        if time.monotonic() > self._deadline:
            raise _Stop
        if label == self._label and self._updates:
            self._times.append(time.perf_counter())


def _shortened(value: Any) -> Any:
    if isinstance(value, Schedule):
        updates = min(UPDATES_TIMED, value.max_updates or UPDATES_TIMED)
        # Without epochs, no validation falls between the timed updates.
        return value.model_copy(
            update={"epochs": 0, "min_updates": updates, "max_updates": updates}
        )
    if isinstance(value, BaseModel):
        return value.model_copy(update={name: _shortened(field) for name, field in value})
    return value


def _bytes(root: Path, entry: CacheEntry) -> int:
    manifest, total = entry.manifest, 0
    for name in manifest.files:
        if (path := root / entry.key / manifest.attempt / name).exists():
            is_in_mlflow = name in manifest.checkpoints or name not in entry.outputs
            total += path.stat().st_size * (1 + is_in_mlflow)
    return total
