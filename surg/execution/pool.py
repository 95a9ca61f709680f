"""A pool of `TorchTrainer`s that outlive trials.

Starting a trainer takes as long as a hundred fusion trials, so a single worker serves trials until
it has been idle for a while. A data-parallel stage gets a trainer of its own: a worker group.
"""

import itertools
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ray
import ray.train.torch  # imported now, since threads that import it at once can deadlock

from surg.engine.sharing_probe import sharing_probe
from surg.errors import StoppedError, UserError
from surg.execution.autoscaling import demand, has_label, live_resources
from surg.execution.broker import Broker, Workload
from surg.execution.local import LOCAL_LABEL
from surg.execution.nodes import DriverSettings, node_selector
from surg.execution.resources import WorkerResources
from surg.execution.trainers import WorkerConfig, run_trainer
from surg.execution.worker_start import serve_trials
from surg.progress import ReportProgress

IDLE_SECONDS = 60.0
POLL_SECONDS = 0.25
BUSY_SECONDS = 10.0  # how long the cluster counts as busy after all its workers were
MAX_FAILED_STARTS = 5  # in a row
CLOSE_TIMEOUT_SECONDS = 30.0
LOST_NODES_TIMEOUT_SECONDS = 600.0


class Pool:
    """Starts the broker and the trainers that its workload needs, and asks for more nodes.

    Args:
        max_trials: Returns the most trials that could run at once from now on.
    """

    def __init__(
        self,
        resources: WorkerResources,
        max_trials: Callable[[], int],
        precision: str | None,
        scratch: Path,
        report: ReportProgress,
    ) -> None:
        self.slots = resources.count_slots(live_resources())  # how many workers the cluster holds
        self.error: Exception | None = None  # why trials can no longer run
        self._resources = resources
        self._max_trials = max_trials
        self._scratch = scratch
        self._report = report

        self._cleanup = ExitStack()
        self._settings = DriverSettings()
        self._probe = self._cleanup.enter_context(sharing_probe())
        # On the driver's node, the broker lives as long as the driver does.
        on_this_node = node_selector(self._settings.node_id)
        broker_class = ray.remote(Broker).options(num_cpus=0, label_selector=on_this_node)
        self.broker: Any = broker_class.remote(precision, IDLE_SECONDS)

        self._can_grow = not has_label(LOCAL_LABEL)
        # The watcher is one more process for each trainer, and no local head is ever drained.
        os.environ["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"] = str(int(self._can_grow))
        self._demands = self._cleanup.enter_context(ExitStack())
        self._demanded = Counter[int]()  # like the other counters: trainers, by their size
        self._busy_until = 0.0
        self._last_had_room_at = time.monotonic()

        self._worker_ids = itertools.count()
        self._trainers: dict[threading.Thread, WorkerConfig] = {}
        self._failed_starts = 0
        self._closing = threading.Event()
        self._start_trainer(1)
        self._monitor = threading.Thread(target=self._monitor_workload, daemon=True)
        self._monitor.start()

    def close(self) -> None:
        """End the trainers and the broker, and wait for the pool's threads.

        A thread that called Ray after its shutdown would end the whole process.
        """
        self._closing.set()
        self.broker.close.remote()
        self._monitor.join(CLOSE_TIMEOUT_SECONDS)
        self._cleanup.close()
        for thread in self._trainers:
            thread.join(CLOSE_TIMEOUT_SECONDS)
        # Tune has pickled its handle, so Ray would keep it for as long as the driver is connected.
        ray.kill(self.broker)

    def _monitor_workload(self) -> None:
        while not self.error and not self._closing.wait(POLL_SECONDS):
            try:
                workload = ray.get(self.broker.workload.remote())
                for label, done, total in workload.progress:
                    self._report(label, done, total)
                if workload.refusal:
                    self.error = UserError(workload.refusal)
                if self._can_grow:
                    self.slots = self._resources.count_slots(live_resources())
                without_room = self._start_trainers(workload)
                if self._can_grow:
                    self._ask_for_nodes(workload, without_room)
                self._check_for_lost_nodes(workload)
            except Exception as error:  # whatever it is, trials can no longer reach workers
                self.error = StoppedError(f"The Ray cluster stopped answering: {error}")

    def _start_trainers(self, workload: Workload) -> Counter[int]:
        """Start the trainers that the workload needs. Count, by size, those without room."""
        self._trainers = {
            thread: config for thread, config in self._trainers.items() if thread.is_alive()
        }
        free_slots = self.slots
        admitted = Counter[int]()
        for size in workload.group_sizes:  # groups first, since other trials wait for their stages
            if size <= free_slots:
                free_slots -= size
                admitted[size] += 1
        self.broker.limit_single_workers.remote(free_slots)
        admitted[1] = min(workload.single_tasks, free_slots)

        running = Counter(config.size for config in self._trainers.values())
        for size in (admitted - running).elements():
            if self._used_slots() + size <= self.slots:
                self._start_trainer(size)
        wanted = Counter(workload.group_sizes) + Counter({1: workload.single_tasks})
        return wanted - admitted

    def _used_slots(self) -> int:
        return sum(config.size for config in self._trainers.values())

    def _ask_for_nodes(self, workload: Workload, without_room: Counter[int]) -> None:
        """Show an autoscaler the trainers without room, and more while all workers are busy."""
        if workload.waiting_trials:  # new trials would only wait too
            self._busy_until = 0.0
        elif workload.single_tasks >= self.slots:
            self._busy_until = time.monotonic() + BUSY_SECONDS

        wanted = without_room.copy()
        if time.monotonic() < self._busy_until:
            wanted[1] = max(wanted[1], min(self.slots, self._max_trials() - self.slots))
        # A demand would take a free slot, or the one that a starting trainer needs.
        if self._used_slots() < self.slots:
            del wanted[1]
        if any(each.worker_id not in workload.started_workers for each in self._trainers.values()):
            wanted.clear()

        if wanted != self._demanded:
            self._demands.close()
            for size in wanted.elements():
                self._demands.enter_context(demand(self._resources, size))
            self._demanded = wanted

    def _check_for_lost_nodes(self, workload: Workload) -> None:
        needed = max(workload.group_sizes, default=min(workload.single_tasks, 1))
        if self.slots >= needed:
            self._last_had_room_at = time.monotonic()
        elif time.monotonic() > self._last_had_room_at + LOST_NODES_TIMEOUT_SECONDS:
            message = f"The cluster has lost nodes, and no longer holds {needed} worker(s)."
            self.error = StoppedError(message)

    def _start_trainer(self, size: int) -> None:
        worker_id = next(self._worker_ids)
        config = WorkerConfig(
            self.broker, worker_id, size, self._resources, self._settings, self._probe
        )
        thread = threading.Thread(target=self._run_trainer, args=[config], daemon=True)
        self._trainers[thread] = config
        thread.start()

    def _run_trainer(self, config: WorkerConfig) -> None:
        """Run one trainer until it ends, and then remove its worker from the broker."""
        cause = ""
        try:
            run_trainer(serve_trials, config, self._scratch, self._closing)
        except Exception as error:  # Train wraps every way of losing a worker
            cause = str(error)
        if self._closing.is_set():
            return
        workers_can_start = ray.get(self.broker.remove_worker.remote(config.worker_id, cause))
        self._failed_starts = 0 if workers_can_start else self._failed_starts + 1
        if self._failed_starts >= MAX_FAILED_STARTS:
            self.error = self.error or StoppedError(f"No Ray Train worker could start: {cause}")
