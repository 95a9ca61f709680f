"""Walking a plan: reuse each stage that the cache has, and compute the rest."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from surg.digests import derive_seed
from surg.errors import BusyError
from surg.pipeline.cache import StageCache
from surg.pipeline.entry import DamagedEntryError, Entry
from surg.pipeline.stage import Job, Node, Plan, Workspace
from surg.progress import Report, ignore_progress
from surg.training.judge import Judge

SECONDS_BETWEEN_LEASE_TRIES = 0.5


class OtherWorkersError(Exception):
    """The next missing stage is for another number of workers than this runner has."""

    def __init__(self, key: str, workers: int) -> None:
        super().__init__(key, workers)
        self.key, self.workers = key, workers


@dataclass
class Walk:
    """How far a plan has got. It stays valid when `advance` raises."""

    entries: dict[str, Entry] = field(default_factory=dict)  # by node name
    computed: list[str] = field(default_factory=list)
    judges: Mapping[str, Judge] = field(default_factory=dict)  # of trainings that may be pruned

    @property
    def reused(self) -> list[str]:
        return [name for name in self.entries if name not in self.computed]


class Runner:
    # How many ranks compute a stage together. None: there are no others to hand a stage to, so one
    # that asks for several, and is not cached, is computed alone and keyed as such.
    workers: int | None = None

    def __init__(
        self,
        cache: StageCache | None = None,
        workspace: Workspace | None = None,
        report: Report = ignore_progress,
        computed: Callable[[Node], object] = lambda node: None,
    ) -> None:
        self.cache, self.workspace = cache or StageCache(), workspace or Workspace()
        self.report, self._computed = report, computed

    def run(self, plan: Plan) -> Walk:
        """Finish the plan, waiting for stages that another process is computing."""
        walk = Walk()
        while True:
            try:
                self.advance(plan, walk)
                return walk
            except BusyError:
                time.sleep(SECONDS_BETWEEN_LEASE_TRIES)

    def advance(self, plan: Plan, walk: Walk) -> None:
        """Finish the plan, or raise BusyError at a stage that another process is computing."""
        damaged: Counter[str] = Counter()
        while True:
            walk.entries.clear()
            try:
                for node in plan:
                    walk.entries[node.name] = self._obtain(node, walk)
                return
            except DamagedEntryError as error:
                damaged[error.entry.key] += 1
                if damaged[error.entry.key] > 2:
                    raise OSError(f"The disk under {self.cache.root} damages new files.") from error
                self.cache.discard(error.entry)

    def _obtain(self, node: Node, walk: Walk) -> Entry:
        parents = {role: walk.entries[name] for role, name in node.parents.items()}
        key = node.key(parents)
        if entry := self.cache.find(key):
            return entry
        if node.workers > 1 and self.workers is None:
            return self._obtain(replace(node, workers=1), walk)
        # Computing a light stage twice costs less than a lease on shared storage.
        with self.cache.lease(key, across_nodes=not node.stage.light):
            if entry := self.cache.find(key):  # its last holder may just have finished
                return entry
            if node.workers != (self.workers or 1):
                raise OtherWorkersError(key, node.workers)
            entry = self._compute(node, key, parents, walk.judges.get(node.name))
        if node.name not in walk.computed:
            walk.computed.append(node.name)
        self._computed(node)
        return entry

    def _compute(
        self, node: Node, key: str, parents: dict[str, Entry], judge: Judge | None
    ) -> Entry:
        started = time.perf_counter()
        if not node.stage.light:
            self.cache.fetch_checkpoint(key)
        with self.cache.attempt(key) as folder:
            job = self.job(node, parents, folder, self.cache.checkpoint_path(key), judge)
            job.checkpoint_saved = partial(self.cache.share_checkpoint, key)
            self.run_stage(node, job)
            return self.cache.commit(
                folder,
                stage=node.name,
                settings=node.settings(),
                parents={role: entry.key for role, entry in parents.items()},
                metrics=job.metrics,
                curves=job.curves,
                seconds=time.perf_counter() - started,
                ended=time.time(),
                light=node.stage.light,
                checkpoints=node.stage.checkpoints,
            )

    def job(
        self,
        node: Node,
        parents: dict[str, Entry],
        folder: Path,
        checkpoint: Path,
        judge: Judge | None,
    ) -> Job:
        return Job(
            name=node.name,
            parents=parents,
            folder=folder,
            checkpoint=checkpoint,
            workspace=self.workspace,
            report=self.report,
            judge=judge,
        )

    def run_stage(self, node: Node, job: Job) -> None:
        self.workspace.features.begin_stage()
        # Whatever ran before in this process must leave no trace in the result.
        torch.default_generator.manual_seed(derive_seed(getattr(node.stage, "seed", None)))
        node.stage.run(job)
