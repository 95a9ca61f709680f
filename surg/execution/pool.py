"""A pool of `TorchTrainer`s that outlive trials.

Starting a trainer takes as long as a hundred fusion trials, so a single worker serves trials until
it has been idle for a while. A data-parallel stage gets a trainer of its own: a worker group.
"""

import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
import ray.train.torch  # imported now, since threads that import it at once can deadlock

from surg.execution.broker import Broker, Workload
from surg.execution.nodes import DriverSettings, check_nodes_share_state, node_selector
from surg.execution.resources import (
    MAX_WORKERS,
    ResourceRequest,
    choose_worker_resources,
    cluster_capacity,
)
from surg.execution.trainers import run_trainer
from surg.progress import ReportProgress

IDLE_SECONDS = 60.0
POLL_SECONDS = 0.25
MAX_FAILED_STARTS = 5  # in a row
RECOUNT_SECONDS = 10.0  # between counts of the cluster's slots
CLOSE_TIMEOUT_SECONDS = 20.0
LOST_NODES_TIMEOUT_SECONDS = 600.0


class Pool:
    """Starts the broker, and as many trainers as its workload needs and the cluster holds.

    `stop_sweep` is called with the reason when trials can no longer run.
    """

    def __init__(
        self,
        request: ResourceRequest,
        precision: str | None,
        scratch: Path,
        report: ReportProgress,
        stop_sweep: Callable[[str], None],
    ) -> None:
        self._scratch = scratch
        self._report = report
        self._stop_sweep = stop_sweep
        self._settings = DriverSettings()

        capacity = cluster_capacity()
        self._resources = choose_worker_resources(capacity, request)
        check_nodes_share_state(self._settings)
        self._slots = self._resources.count_slots(capacity)
        self.concurrency = min(request.concurrency or MAX_WORKERS, self._slots)

        options = {
            "num_cpus": 0,
            "max_concurrency": 100_000,
            # On the driver's node, the broker lives as long as the driver does.
            "label_selector": node_selector(self._settings.node_id),
        }
        broker_class = ray.remote(**options)(Broker)  # type: ignore[call-overload]
        self.broker: Any = broker_class.remote(precision, IDLE_SECONDS, self.concurrency)

        self._worker_ids = itertools.count()
        self._trainer_sizes: dict[threading.Thread, int] = {}  # each trainer runs in a thread
        self._failed_starts = 0
        self._last_had_room_at = time.monotonic()
        self._closing = threading.Event()
        logging.getLogger("ray.train").setLevel(logging.CRITICAL)  # the driver reports failures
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
        for thread in self._trainer_sizes:
            thread.join(CLOSE_TIMEOUT_SECONDS)
        # Tune has pickled its handle, so Ray would keep it for as long as the driver is connected.
        ray.kill(self.broker)

    def _monitor_workload(self) -> None:
        while not self._closing.wait(POLL_SECONDS):
            try:
                workload = ray.get(self.broker.workload.remote())
                for label, done, total in workload.progress:
                    self._report(label, done, total)
                self._scale_to(workload)
            except Exception as error:  # whatever it is, trials can no longer reach workers
                if not self._closing.is_set():
                    self._stop_sweep(f"The Ray cluster stopped answering: {error}")
                return

    def _scale_to(self, workload: Workload) -> None:
        """Start the trainers that the workload needs, as far as the cluster has slots."""
        self._trainer_sizes = {
            thread: size for thread, size in self._trainer_sizes.items() if thread.is_alive()
        }
        # Each of these counts trainers by their number of workers.
        running = Counter(self._trainer_sizes.values())
        wanted = Counter(workload.group_sizes) + Counter({1: workload.single_tasks})
        has_enough = not workload.group_sizes and running >= wanted
        # A trainer may be waiting for a node that is gone, so recount now and then in any case.
        if has_enough and time.monotonic() < self._last_had_room_at + RECOUNT_SECONDS:
            return
        self._recount_slots(needed=max(wanted, default=0))

        free_slots = self._slots
        admitted = Counter[int]()
        for size in workload.group_sizes:  # groups first, since other trials wait for their stages
            if size <= free_slots:
                free_slots -= size
                admitted[size] += 1
        self.broker.limit_single_workers.remote(free_slots)
        admitted[1] = min(workload.single_tasks, free_slots)

        for size in (admitted - running).elements():
            if sum(self._trainer_sizes.values()) + size <= self._slots:
                self._start_trainer(size)

    def _recount_slots(self, needed: int) -> None:
        """Count the cluster's slots, and stop the sweep if they have been too few for long."""
        self._slots = self._resources.count_slots(cluster_capacity())
        if self._slots >= needed:
            self._last_had_room_at = time.monotonic()
        elif time.monotonic() > self._last_had_room_at + LOST_NODES_TIMEOUT_SECONDS:
            self._stop_sweep(f"The cluster has lost nodes, and no longer holds {needed} worker(s).")

    def _start_trainer(self, size: int) -> None:
        worker_id = next(self._worker_ids)
        thread = threading.Thread(target=self._run_trainer, args=(worker_id, size), daemon=True)
        self._trainer_sizes[thread] = size
        thread.start()

    def _run_trainer(self, worker_id: int, size: int) -> None:
        """Run one trainer until it ends, and then remove its worker from the broker."""
        cause = ""
        try:
            run_trainer(
                self.broker, worker_id, size, self._resources, self._settings, self._scratch
            )
        except Exception as error:  # Train wraps every way of losing a worker
            cause = str(error)
        if self._closing.is_set():
            return
        had_started = ray.get(self.broker.remove_worker.remote(worker_id, cause))
        self._failed_starts = 0 if had_started else self._failed_starts + 1
        if self._failed_starts >= MAX_FAILED_STARTS:
            self._stop_sweep(f"No Ray Train worker could start: {cause}")
