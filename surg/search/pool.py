"""A pool of `TorchTrainer`s that outlive trials.

Starting a trainer takes as long as a hundred fusion trials, so a single worker serves until it has
been idle for a while. A data-parallel stage gets a trainer of its own: a gang.
"""

import itertools
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.execution.callback import ControllerCallback

from surg.progress import Report
from surg.search.broker import Broker, Snapshot
from surg.search.nodes import DriverSettings, check_nodes_share_state
from surg.search.shape import MOST_WORKERS, Demand, choose_shape, cluster_nodes

IDLE_SECONDS = 60.0
POLL_SECONDS = 0.25
MOST_FAILED_STARTS = 5
SECONDS_TO_CLOSE = 20.0
SECONDS_FOR_NODES_TO_RETURN = 600.0


class _SharedDevices(Backend):
    share_cuda_visible_devices = True  # NCCL connects a node's GPUs directly only if it sees them


@dataclass
class _OwnProcessGroup(BackendConfig):
    """Train's own would listen on every interface, even for one worker. Gangs form theirs."""

    backend: str = "none"

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedDevices


class _EndWithSweep(ControllerCallback):
    """Train can abort a run only from a main thread, and a busy or unplaced one would outlast us."""

    def __init__(self, broker: Any) -> None:
        self._broker = broker

    def after_controller_start(self, train_run_context: Any) -> None:
        # Ray then ends the controller's workers, and frees their resources.
        self._broker.until_closed.remote().future().add_done_callback(lambda _: os._exit(0))


def _serve(config: dict[str, Any]) -> None:
    config.pop("settings").apply()
    from surg.search import gang, worker  # only a worker should pay for these imports

    (gang.serve if config.pop("size") > 1 else worker.serve)(**config)


class Pool:
    def __init__(
        self,
        demand: Demand,
        precision: str | None,
        scratch: Path,
        report: Report,
        give_up: Callable[[str], None],
    ) -> None:
        self._scratch, self._report, self._give_up = scratch, report, give_up
        self._demand, self._settings = demand, DriverSettings()
        self._shape = choose_shape(nodes := cluster_nodes(), demand)
        check_nodes_share_state(self._settings)
        self._slots = self._shape.slots(nodes)
        self.concurrency = min(demand.concurrency or MOST_WORKERS, self._slots)
        options = {
            "num_cpus": 0,
            "max_concurrency": 100_000,
            "label_selector": {"ray.io/node-id": self._settings.node},  # it lives as long as we do
        }
        self.broker: Any = ray.remote(**options)(Broker).remote(precision, IDLE_SECONDS)  # type: ignore[call-overload]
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
        if not snapshot.gangs and Counter(self._trainers.values()) >= wanted:
            self._fitted_at = time.monotonic()
            return
        self._count_slots(max(wanted))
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
            self._trainer(worker, size).fit()
        except Exception as error:  # Train wraps every way of losing a worker
            cause = str(error)
        if self._closing.is_set():
            return
        started = ray.get(self.broker.forget.remote(worker, cause))
        self._failed_starts = 0 if started else self._failed_starts + 1
        if self._failed_starts >= MOST_FAILED_STARTS:
            self._give_up(f"No Ray Train worker could start: {cause}")

    def _trainer(self, worker: int, size: int) -> Any:
        from ray.train.torch import TorchTrainer

        shape = self._shape
        return TorchTrainer(
            _serve,
            train_loop_config={
                "settings": self._settings,
                "size": size,
                "broker": self.broker,
                "worker": worker,
                "shape": shape,
            },
            torch_config=_OwnProcessGroup(),  # type: ignore[arg-type]
            scaling_config=ScalingConfig(
                num_workers=size,
                use_gpu=shape.gpus > 0,
                resources_per_worker={"CPU": shape.cpus, "GPU": shape.gpus},
            ),
            run_config=RunConfig(
                name=f"worker-{worker}",
                storage_path=str(self._scratch),
                callbacks=[_EndWithSweep(self.broker)],
            ),
        )
