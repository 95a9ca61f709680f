"""A pool of `TorchTrainer`s that outlive trials.

Starting a trainer takes as long as a hundred fusion trials, so a single worker serves until it has
been idle for a while. A data-parallel stage gets a trainer of its own: a gang.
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
import ray.train.torch  # now, since threads that import at once can deadlock

from surg.execution.broker import Broker, Snapshot
from surg.execution.nodes import DriverSettings, check_nodes_share_state
from surg.execution.resources import (
    MOST_WORKERS,
    ResourceRequest,
    choose_worker_resources,
    cluster_nodes,
)
from surg.execution.trainers import run_trainer
from surg.progress import ReportProgress

IDLE_SECONDS = 60.0
POLL_SECONDS = 0.25
MOST_FAILED_STARTS = 5
SECONDS_BETWEEN_COUNTS = 10.0
SECONDS_TO_CLOSE = 20.0
SECONDS_FOR_NODES_TO_RETURN = 600.0


class Pool:
    def __init__(
        self,
        demand: ResourceRequest,
        precision: str | None,
        scratch: Path,
        report: ReportProgress,
        give_up: Callable[[str], None],
    ) -> None:
        self._scratch, self._report, self._give_up = scratch, report, give_up
        self._demand, self._settings = demand, DriverSettings()
        self._shape = choose_worker_resources(nodes := cluster_nodes(), demand)
        check_nodes_share_state(self._settings)
        self._slots = self._shape.slots(nodes)
        self.concurrency = min(demand.concurrency or MOST_WORKERS, self._slots)
        options = {
            "num_cpus": 0,
            "max_concurrency": 100_000,
            "label_selector": {"ray.io/node-id": self._settings.node},  # it lives as long as we do
        }
        actor = ray.remote(**options)(Broker)  # type: ignore[call-overload]
        self.broker: Any = actor.remote(precision, IDLE_SECONDS, self.concurrency)
        self._numbers = itertools.count()
        self._trainers: dict[threading.Thread, int] = {}  # → its number of workers
        self._failed_starts = 0
        self._fitted_at = time.monotonic()
        self._closing = threading.Event()
        logging.getLogger("ray.train").setLevel(logging.CRITICAL)  # the driver reports failures
        self._start_trainer(1)
        self._follower = threading.Thread(target=self._follow_demand, daemon=True)
        self._follower.start()

    def close(self) -> None:
        """Waits for our threads: one that calls Ray after its shutdown ends the whole process."""
        self._closing.set()
        self.broker.close.remote()
        self._follower.join(SECONDS_TO_CLOSE)
        for thread in self._trainers:
            thread.join(SECONDS_TO_CLOSE)

    def _follow_demand(self) -> None:
        while not self._closing.wait(POLL_SECONDS):
            try:
                self._adjust(ray.get(self.broker.snapshot.remote()))
            except Exception as error:  # whatever it is, trials can no longer reach workers
                if not self._closing.is_set():
                    self._give_up(f"The Ray cluster stopped answering: {error}")
                return

    def _adjust(self, snapshot: Snapshot) -> None:
        for progress in snapshot.progress:
            self._report(*progress)
        self._trainers = {thread: n for thread, n in self._trainers.items() if thread.is_alive()}
        wanted = Counter(snapshot.gangs) + Counter({1: snapshot.single})
        supplied = not snapshot.gangs and Counter(self._trainers.values()) >= wanted
        # A trainer may be waiting for a node that is gone, so count now and then in any case.
        if supplied and time.monotonic() < self._fitted_at + SECONDS_BETWEEN_COUNTS:
            return
        self._count_slots(max(wanted, default=0))
        room, admitted = self._slots, Counter[int]()
        for size in snapshot.gangs:  # gangs first, since other trials wait for their stages
            if size <= room:
                room -= size
                admitted[size] += 1
        self.broker.limit.remote(room)
        admitted[1] = min(snapshot.single, room)
        for size in (admitted - Counter(self._trainers.values())).elements():
            if sum(self._trainers.values()) + size <= self._slots:
                self._start_trainer(size)

    def _count_slots(self, needed: int) -> None:
        self._slots = self._shape.slots(cluster_nodes())
        if self._slots >= needed:
            self._fitted_at = time.monotonic()
        elif time.monotonic() > self._fitted_at + SECONDS_FOR_NODES_TO_RETURN:
            self._give_up(f"The cluster has lost nodes, and no longer holds {needed} worker(s).")

    def _start_trainer(self, size: int) -> None:
        thread = threading.Thread(target=self._train, args=(next(self._numbers), size), daemon=True)
        self._trainers[thread] = size
        thread.start()

    def _train(self, worker: int, size: int) -> None:
        cause = ""
        try:
            run_trainer(self.broker, worker, size, self._shape, self._settings, self._scratch)
        except Exception as error:  # Train wraps every way of losing a worker
            cause = str(error)
        if self._closing.is_set():
            return
        started = ray.get(self.broker.forget.remote(worker, cause))
        self._failed_starts = 0 if started else self._failed_starts + 1
        if self._failed_starts >= MOST_FAILED_STARTS:
            self._give_up(f"No Ray Train worker could start: {cause}")
