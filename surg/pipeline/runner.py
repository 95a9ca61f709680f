"""Walking a plan: reuse each stage that the cache has, and compute the rest."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from surg.digests import derive_seed
from surg.pipeline.cache import BusyError, DamagedEntryError, Entry, StageCache
from surg.pipeline.stage import Job, Node, Plan, Workspace
from surg.progress import Report, ignore_progress

SECONDS_BETWEEN_LEASE_TRIES = 0.5


@dataclass
class Walk:
    """How far a plan has got. It stays valid when `advance` raises."""

    entries: dict[str, Entry] = field(default_factory=dict)  # by node name
    computed: list[str] = field(default_factory=list)

    @property
    def reused(self) -> list[str]:
        return [name for name in self.entries if name not in self.computed]


class Runner:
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
                damaged[error.key] += 1
                if damaged[error.key] > 1:
                    raise OSError(f"The disk under {self.cache.root} damages new files.") from error
                self.cache.discard(error.key)

    def _obtain(self, node: Node, walk: Walk) -> Entry:
        parents = {role: walk.entries[name] for role, name in node.parents.items()}
        key = node.stage.key(parents)
        if entry := self.cache.find(key):
            return entry
        with self.cache.lease(key):
            if entry := self.cache.find(key):  # its last holder may just have finished
                return entry
            entry = self._compute(node, key, parents)
        if node.name not in walk.computed:
            walk.computed.append(node.name)
        self._computed(node)
        return entry

    def _compute(self, node: Node, key: str, parents: dict[str, Entry]) -> Entry:
        started = time.perf_counter()
        self.workspace.features.begin_stage()
        # Whatever ran before in this process must leave no trace in the result.
        torch.default_generator.manual_seed(derive_seed(getattr(node.stage, "seed", None)))
        with self.cache.attempt(key) as folder:
            job = Job(
                name=node.name,
                parents=parents,
                folder=folder,
                checkpoint=self.cache.checkpoint_path(key),
                workspace=self.workspace,
                report=self.report,
            )
            node.stage.run(job)
            return self.cache.commit(
                folder,
                stage=node.name,
                settings=node.stage.model_dump(mode="json"),
                parents={role: entry.key for role, entry in parents.items()},
                metrics=job.metrics,
                curves=job.curves,
                seconds=time.perf_counter() - started,
                ended=time.time(),
                light=node.stage.light,
                checkpoints=node.stage.checkpoints,
            )
