"""Stages, their cache keys, and the plans that connect them.

A stage is a set of settings with a `run` method that sees only those and its parents' outputs, so
its key cannot miss an input.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from surg.digests import json_digest
from surg.engine.entry import VIEWS, CacheEntry, Curves
from surg.engine.pruner import Pruner
from surg.engine.shared_files import SharedFiles
from surg.progress import ReportProgress
from surg.settings import Settings, dump_for_key, walk_settings

KEY_LENGTH = 40


@dataclass(kw_only=True)
class BaseJob:
    """One computation of a stage: what it may read, and where its results go."""

    name: str
    parents: Mapping[str, CacheEntry]  # by role
    folder: Path  # for the outputs
    checkpoint: Path  # a file that outlives an interruption
    report: ReportProgress
    shared_files: SharedFiles | None = None  # outputs in common with other runs of the stage
    pruner: Pruner | None = None
    checkpoint_saved: Callable[[], None] = lambda: None
    metrics: dict[str, float] = field(default_factory=dict)
    curves: Curves = field(default_factory=dict)

    def view(self, name: str) -> Path:
        """Return the path for a picture or table that people look at, and no stage reads."""
        return self.folder / VIEWS / name


class BaseStage(Settings):
    """A cached computation. Leave out, or normalise, any field that has no effect on its result."""

    version: ClassVar[int]  # raise it when a release gives another result for the same settings
    # The stage's name in its key; by default the class's. Set it when you rename the class.
    key_name: ClassVar[str | None] = None
    # A light stage is cheap and belongs to one trial, so it is logged in that trial's run.
    light: ClassVar[bool] = False
    data_parallel: ClassVar[bool] = False  # a long training, which several workers can share
    prunable: ClassVar[bool] = False  # a training that passes its validation scores to `pruner`
    checkpoints: ClassVar[tuple[str, ...]] = ()  # the outputs that MLflow stores

    @abstractmethod
    def run(self, job: Any) -> None:
        """Write the outputs into `job.folder`."""

    def classes_used(self) -> list[type]:
        """Return the classes from which the search for this stage's code starts.

        Override it to add any class that `run` looks up by name, and does not import.
        """
        return [type(settings) for settings in walk_settings(self)]


@dataclass(frozen=True)
class Node:
    """A stage's place in a plan."""

    name: str
    stage: BaseStage
    parents: dict[str, str] = field(default_factory=dict)  # role → an earlier node's name
    workers: int = 1
    code: str | None = None  # a digest of the edits to the stage's code, if there are any
    # Estimates the size of its outputs, if they can fill a disk. It may take seconds.
    expected_bytes: Callable[[], int] | None = field(default=None, compare=False)

    def parent_entries(self, entries: Mapping[str, CacheEntry]) -> dict[str, CacheEntry]:
        """Pick this node's parents, by role, from the plan's entries, by node name."""
        return {role: entries[name] for role, name in self.parents.items()}

    def key(self, parents: Mapping[str, CacheEntry]) -> str:
        """Return the cache key, which covers everything that can change the result."""
        identity = {
            "stage": self.stage.key_name or type(self.stage).__name__,
            "version": self.stage.version,
            "settings": dump_for_key(self.stage),
            "parents": {role: entry.digest for role, entry in parents.items()},
        }
        if self.workers > 1:
            identity["workers"] = self.workers
        if self.code:
            identity["code"] = self.code
        return json_digest(identity)[:KEY_LENGTH]

    def settings(self) -> dict[str, Any]:
        """Return the settings to show and store with the result."""
        workers = {"workers": self.workers} if self.stage.data_parallel else {}
        return self.stage.model_dump(mode="json") | workers


Plan = list[Node]  # parents come before their children


def with_ancestors(plan: Plan, names: list[str]) -> Plan:
    """Return the named nodes, and all the nodes that they depend on."""
    needed = set(names)
    for node in reversed(plan):
        if node.name in needed:
            needed.update(node.parents.values())
    return [node for node in plan if node.name in needed]
