"""A stage is its settings and a `run` that sees nothing else, so its key cannot miss an input."""

import os
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from PIL import Image

from surg.digests import json_digest
from surg.pipeline.entry import VIEWS, Entry
from surg.progress import Report
from surg.settings import Settings, Source
from surg.training.checkpoint import Curves
from surg.training.device import Precision, default_device, reuse_freed_memory
from surg.training.features import FeatureCache, default_budget
from surg.training.judge import Judge
from surg.training.learner import Session
from surg.training.weights import pretrained_source

T = TypeVar("T")

OBJECTS_KEPT = 8


class Workspace:
    """What a process keeps warm between stages. Keys are digests, so nothing goes stale."""

    def __init__(self, device: torch.device | None = None, gpu_share: float = 1.0) -> None:
        reuse_freed_memory()
        self.device = device or default_device()
        self.features = FeatureCache(default_budget(self.device, gpu_share))
        self._objects: OrderedDict[Hashable, Any] = OrderedDict()

    def keep(self, key: Hashable, load: Callable[[], T]) -> T:
        """A shared object, which callers must not change."""
        if key not in self._objects:
            self._objects[key] = load()
            if len(self._objects) > OBJECTS_KEPT:
                self._objects.popitem(last=False)
        self._objects.move_to_end(key)
        kept: T = self._objects[key]
        return kept

    def clear(self) -> None:
        self._objects.clear()
        self.features.clear()


@dataclass(kw_only=True)
class Job:
    """One computation of a stage: what it may read, and where its results go."""

    name: str
    parents: Mapping[str, Entry]  # by role
    folder: Path
    checkpoint: Path
    workspace: Workspace
    report: Report
    judge: Judge | None = None
    checkpoint_saved: Callable[[], None] = lambda: None
    metrics: dict[str, float] = field(default_factory=dict)
    curves: Curves = field(default_factory=dict)

    def session(self, seed: int, precision: Precision) -> Session:
        return Session(
            seed=seed,
            device=self.workspace.device,
            precision=precision,
            label=self.name,
            report=self.report,
            checkpoint=self.checkpoint,
            checkpoint_saved=self.checkpoint_saved,
            judge=self.judge,
        )

    def view(self, name: str) -> Path:
        """Where to write a picture or table for people. MLflow shows it."""
        return self.folder / VIEWS / name

    def show(self, name: str, picture: Image.Image) -> None:
        picture.save(self.view(f"{name}.jpg"), quality=90)


class Stage(Settings):
    """Fields are the effective settings: leave out, or normalise, whatever has no effect."""

    version: ClassVar[int]  # raise it when the same settings give another result
    # A light stage is cheap and particular to a trial, and is logged within that trial's run.
    light: ClassVar[bool] = False
    data_parallel: ClassVar[bool] = False  # a long training, which `workers` ranks share
    # Outputs that MLflow keeps. Frames and cut-outs are patient pixels, and are never among them.
    checkpoints: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def run(self, job: Job) -> None:
        """Write the outputs into `job.folder`."""

    def key(self, parents: Mapping[str, Entry], workers: int = 1) -> str:
        identity = {
            "stage": type(self).__name__,
            "version": self.version,
            "settings": self.model_dump(mode="json"),
            "parents": {role: entry.digest for role, entry in parents.items()},
        }
        return json_digest(identity | ({"workers": workers} if workers > 1 else {}))[:40]


@dataclass(frozen=True)
class Node:
    name: str
    stage: Stage
    parents: dict[str, str] = field(default_factory=dict)  # role → an earlier node's name
    workers: int = 1

    def key(self, parents: Mapping[str, Entry]) -> str:
        return self.stage.key(parents, self.workers)

    def settings(self) -> dict[str, Any]:
        workers = {"workers": self.workers} if self.stage.data_parallel else {}
        return self.stage.model_dump(mode="json") | workers


Plan = list[Node]  # parents first


def needed_for(plan: Plan, names: list[str]) -> Plan:
    """These nodes, and all that they depend on."""
    needed = set(names)
    for node in reversed(plan):
        if node.name in needed:
            needed.update(node.parents.values())
    return [node for node in plan if node.name in needed]


def outside_inputs(plan: Plan, values: Mapping[str, Any]) -> dict[str, str]:
    """Location → digest, of the weights that the stages name and the files that the recipe does."""
    named = [text for text in values.values() if isinstance(text, str) and os.path.isfile(text)]  # noqa: PTH113 (any text)
    return {name: pretrained_source(name).digest for name in named} | {
        f"{source.location} ({node.name})": source.digest
        for node in plan
        if node.name != "data"
        for source in _sources([node.stage])
    }


def changed_input(plan: Plan, values: Mapping[str, Any], earlier: Mapping[str, str]) -> str | None:
    """One of `outside_inputs` that no longer has its earlier digest."""
    now = outside_inputs(plan, values).items()
    return next((name for name, digest in now if earlier.get(name, digest) != digest), None)


def _sources(values: Iterable[Any]) -> Iterator[Source]:
    for value in values:
        if isinstance(value, Source):
            yield value
        elif isinstance(value, Settings):
            yield from _sources(vars(value).values())
