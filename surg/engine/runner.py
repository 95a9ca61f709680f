"""Runs a plan: reuses each stage that the cache has, and computes the rest."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from surg.engine.cache import StageCache
from surg.engine.entry import CacheEntry, DamagedEntryError
from surg.engine.lease import LeaseLostError
from surg.engine.pruner import Pruner
from surg.engine.stage import BaseJob, Node, Plan
from surg.errors import BusyError, UserError
from surg.progress import ReportProgress, ignore_progress

SECONDS_BETWEEN_LEASE_TRIES = 0.5
MAX_RECOMPUTATIONS = 2  # of a stage whose files turn out damaged


class WorkerCountError(Exception):
    """The next stage to compute needs another number of workers than this runner has."""

    def __init__(self, key: str, workers: int) -> None:
        super().__init__(key, workers)
        self.key = key
        self.workers = workers


@dataclass
class PlanState:
    """How far a plan has got. It stays valid when `advance` raises."""

    entries: dict[str, CacheEntry] = field(default_factory=dict)  # by node name
    computed: list[str] = field(default_factory=list)
    pruners: Mapping[str, Pruner] = field(default_factory=dict)  # by node name

    @property
    def reused(self) -> list[str]:
        return [name for name in self.entries if name not in self.computed]


class BaseRunner:
    """Runs plans in this process. `on_computed` is called with each node that it computes."""

    # How many workers compute a stage together. With None there is no worker group to hand a stage
    # to, so one that asks for several workers is computed by one, and cached as such.
    workers: int | None = None

    def __init__(
        self,
        cache: StageCache | None = None,
        report: ReportProgress = ignore_progress,
        on_computed: Callable[[Node], object] = lambda node: None,
    ) -> None:
        self.cache = cache or StageCache()
        self.report = report
        self._on_computed = on_computed

    def run(self, plan: Plan) -> PlanState:
        """Finish the plan, waiting for stages that another process is computing."""
        state = PlanState()
        while True:
            try:
                self.advance(plan, state)
                return state
            except (BusyError, LeaseLostError):
                time.sleep(SECONDS_BETWEEN_LEASE_TRIES)

    def advance(self, plan: Plan, state: PlanState) -> None:
        """Finish the plan, or raise BusyError at a stage that another process is computing."""
        times_damaged: Counter[str] = Counter()
        while True:
            state.entries.clear()
            try:
                for node in plan:
                    state.entries[node.name] = self._find_or_compute(node, plan, state)
                return
            except DamagedEntryError as error:
                times_damaged[error.entry.key] += 1
                if times_damaged[error.entry.key] > MAX_RECOMPUTATIONS:
                    raise OSError(f"The disk under {self.cache.root} damages new files.") from error
                self.cache.discard(error.entry)

    def run_stage(self, node: Node, job: BaseJob) -> None:
        """Compute one stage. A subclass can give the stage more to work with."""
        node.stage.run(job)

    def _find_or_compute(self, node: Node, plan: Plan, state: PlanState) -> CacheEntry:
        parents = node.parent_entries(state.entries)
        key = node.key(parents)
        if entry := self.cache.find(key):
            return entry
        if node.workers > 1 and self.workers is None:
            return self._find_or_compute(replace(node, workers=1), plan, state)
        # Computing a light stage twice costs less than a lease on shared storage.
        with self.cache.lease(key, across_nodes=not node.stage.light):
            if entry := self.cache.find(key):  # the lease's last holder may just have finished it
                return entry
            if node.workers != (self.workers or 1):
                raise WorkerCountError(key, node.workers)
            self._check_disk_space([later for later in plan if later.name not in state.entries])
            entry = self._compute(node, key, parents, state.pruners.get(node.name))
        if node.name not in state.computed:
            state.computed.append(node.name)
        self._on_computed(node)
        return entry

    def _check_disk_space(self, remaining: Plan, reused_bytes: int | None = None) -> None:
        """Raise UserError if the outputs of these nodes cannot fit on the cache's disk.

        Until `reused_bytes` is known, all their shared files are assumed to be of use.
        """
        large = {node.name: node for node in remaining if node.expected_bytes}
        if not large:
            return
        free = self.cache.free_bytes()
        needed = sum(node.expected_bytes() for node in remaining if node.expected_bytes)
        if reused_bytes is not None:
            needed -= reused_bytes
        elif needed > free:  # only then is it worth counting what earlier runs have written
            needed -= sum(self.cache.shared_files(node.key({})).size() for node in large.values())
        if needed > free:
            raise UserError(
                f"This run needs about {needed / 1e9:.1f} GB for the outputs of "
                f"{' and '.join(large)}, and {self.cache.root} has "
                f"{free / 1e9:.1f} GB free. Lower data.size, run `surg cache prune`, or set "
                "SURG_HOME to a folder on a larger disk."
            )

    def _compute(
        self, node: Node, key: str, parents: dict[str, CacheEntry], pruner: Pruner | None
    ) -> CacheEntry:
        started = time.perf_counter()
        if not node.stage.light:
            self.cache.fetch_checkpoint(key)
        shared_files = self.cache.shared_files(node.key({}), key)
        # The shared files may turn out to be those of another dataset.
        shared_files.on_first_add = partial(self._check_disk_space, [node])
        with self.cache.attempt(key) as folder:
            job = BaseJob(
                name=node.name,
                parents=parents,
                folder=folder,
                checkpoint=self.cache.checkpoint_path(key),
                checkpoint_saved=partial(self.cache.share_checkpoint, key),
                shared_files=shared_files,
                report=self.report,
                pruner=pruner,
            )
            self.run_stage(node, job)
            return self.cache.commit(
                folder,
                stage=node.name,
                settings=node.settings(),
                code=node.code,
                parents={role: entry.key for role, entry in parents.items()},
                metrics=job.metrics,
                curves=job.curves,
                seconds=time.perf_counter() - started,
                ended=time.time(),
                light=node.stage.light,
                checkpoints=node.stage.checkpoints,
            )
