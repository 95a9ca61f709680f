"""A pool of single-worker `TorchTrainer`s that outlive trials.

Starting a trainer takes longer than a hundred fusion trials, so each one serves until it has been
idle for a while.
"""

import itertools
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.backend import BackendConfig

from surg.home import surg_home
from surg.progress import Report
from surg.search.broker import Broker, Snapshot

IDLE_SECONDS = 60.0
POLL_SECONDS = 0.25
MOST_FAILED_STARTS = 3
CORES_PER_CPU_WORKER = 8  # beyond this, a small convolution gains little from more threads
CORES_PER_GPU_WORKER = 4


@dataclass(frozen=True)
class Shape:
    """How many workers the cluster holds, and what each takes."""

    workers: int
    cpus: int
    gpus: float

    @classmethod
    def of_cluster(cls) -> "Shape":
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if with_gpus := [node for node in nodes if node.get("GPU")]:
            cores = min(int(node.get("CPU", 0) // node["GPU"]) for node in with_gpus)
            gpus = sum(int(node["GPU"]) for node in with_gpus)
            return cls(gpus, min(cores, CORES_PER_GPU_WORKER), 1)
        cores_by_node = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1] or [1]
        cores = min(*cores_by_node, CORES_PER_CPU_WORKER)
        return cls(sum(count // cores for count in cores_by_node), cores, 0)


@dataclass
class _NoProcessGroup(BackendConfig):
    """A lone worker needs no process group, whose store would listen on every interface."""

    backend: str = "none"


def _serve(config: dict[str, Any]) -> None:
    from surg.search.worker import serve  # only the worker should pay for this import

    serve(**config)


class Pool:
    def __init__(
        self,
        shape: Shape,
        precision: str | None,
        scratch: Path,
        report: Report,
        give_up: Callable[[str], None],
    ) -> None:
        self._shape, self._scratch, self._report, self._give_up = shape, scratch, report, give_up
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}  # it lives with us
        options = {"num_cpus": 0, "max_concurrency": 100_000, "label_selector": here}
        self.broker: Any = ray.remote(**options)(Broker).remote(precision, IDLE_SECONDS)  # type: ignore[call-overload]
        self._numbers = itertools.count()
        self._trainers: list[threading.Thread] = []
        self._failed_starts = 0
        self._closing = threading.Event()
        self._start_trainer()
        threading.Thread(target=self._follow_demand, daemon=True).start()

    def close(self) -> None:
        self._closing.set()
        self.broker.close.remote()

    def join(self, seconds: float) -> None:
        for trainer in self._trainers:
            trainer.join(seconds)

    def _follow_demand(self) -> None:
        while not self._closing.wait(POLL_SECONDS):
            try:
                snapshot: Snapshot = ray.get(self.broker.snapshot.remote())
            except Exception as error:  # whatever it is, trials can no longer reach workers
                if not self._closing.is_set():
                    self._give_up(f"The Ray cluster stopped answering: {error}")
                return
            for progress in snapshot.progress:
                self._report(*progress)
            self._trainers = [trainer for trainer in self._trainers if trainer.is_alive()]
            for _ in range(min(snapshot.demand, self._shape.workers) - len(self._trainers)):
                self._start_trainer()

    def _start_trainer(self) -> None:
        trainer = threading.Thread(target=self._train, args=[next(self._numbers)], daemon=True)
        self._trainers.append(trainer)
        trainer.start()

    def _train(self, worker: int) -> None:
        cause = ""
        try:
            self._trainer(worker).fit()
        except Exception as error:  # Train wraps every way of losing a worker
            cause = str(error)
        if self._closing.is_set():
            return
        served = worker in ray.get(self.broker.snapshot.remote()).served
        self.broker.forget.remote(worker, cause)
        self._failed_starts = 0 if served else self._failed_starts + 1
        if self._failed_starts >= MOST_FAILED_STARTS:
            self._give_up(f"No Ray Train worker could start: {cause}")

    def _trainer(self, worker: int) -> Any:
        from ray.train.torch import TorchTrainer

        shape = self._shape
        ours = {name: value for name, value in os.environ.items() if name.startswith("SURG_")}
        return TorchTrainer(
            _serve,
            train_loop_config={
                "broker": self.broker,
                "worker": worker,
                "threads": max(shape.cpus, 1),
                "environment": ours | {"SURG_HOME": str(surg_home())},
            },
            torch_config=_NoProcessGroup(),  # type: ignore[arg-type]
            scaling_config=ScalingConfig(
                num_workers=1,
                use_gpu=shape.gpus > 0,
                resources_per_worker={"CPU": shape.cpus, "GPU": shape.gpus},
            ),
            run_config=RunConfig(name=f"worker-{worker}", storage_path=str(self._scratch)),
        )
