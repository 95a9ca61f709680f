"""A test all-reduce for the smoke job, on a worker group that is started as a sweep starts one."""

import asyncio
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray

from surg.execution.nodes import (
    DriverSettings,
    current_node_id,
    live_nodes,
    node_selector,
    root_cause,
)
from surg.execution.resources import (
    MAX_WORKERS,
    ResourceRequest,
    Resources,
    WorkerResources,
    choose_worker_resources,
    cluster_capacity,
)
from surg.execution.trainers import run_trainer
from surg.home import state_folder

MESSAGE_MB = 16  # a wrong MTU or a small /dev/shm lets small messages through
MESSAGE_FLOATS = MESSAGE_MB * 2**20 // 4
CLOSE_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class RankResult:
    node_id: str
    backend: str
    correct: bool  # whether this rank got the right sum
    seconds: float


@dataclass(frozen=True)
class AllReduceResult:
    size: int  # the number of ranks asked for
    started: int  # the number that started
    ranks: list[RankResult]  # of those that finished
    failure_cause: str  # why, if some did not finish


def choose_worker_group(
    live: list[Resources], capacity: list[Resources], workers: int | None
) -> tuple[int, WorkerResources]:
    """Return the number of workers, and the resources of each.

    By default the group fills the live nodes, or asks an autoscaler for two workers.
    """
    if workers:
        return workers, choose_worker_resources(capacity, ResourceRequest(group_size=workers))
    resources = choose_worker_resources(capacity, ResourceRequest(concurrency=2))
    wanted = max(resources.count_slots(live), 2)
    return min(wanted, resources.count_slots(capacity), MAX_WORKERS), resources


def run_all_reduce(
    settings: DriverSettings, workers: int | None, timeout_seconds: float
) -> AllReduceResult:
    """Run one all-reduce on a new worker group, and return how far its ranks got."""
    live = [node.resources for node in live_nodes()]
    size, resources = choose_worker_group(live, cluster_capacity(), workers)
    on_driver_node = ray.remote(num_cpus=0, label_selector=node_selector(settings.node_id))
    collector: Any = on_driver_node(_ResultCollector).remote()
    errors: list[str] = []

    def train(scratch: Path) -> None:
        try:
            run_trainer(collector, 0, size, resources, settings, scratch, _run_rank)
        except Exception as error:  # Train wraps every way of losing a worker
            errors.append(root_cause(error))

    with TemporaryDirectory(dir=state_folder("scratch"), ignore_cleanup_errors=True) as scratch:
        trainer = threading.Thread(target=train, args=(Path(scratch),), daemon=True)
        trainer.start()
        trainer.join(timeout_seconds)
        cause = errors[0] if errors else f"timed out after {timeout_seconds:g} s"
        started, ranks = ray.get(collector.close.remote())
        trainer.join(CLOSE_TIMEOUT_SECONDS)
    return AllReduceResult(size, started, ranks, cause)


class _ResultCollector:
    """The actor that the ranks report to. It takes the place of a sweep's broker."""

    def __init__(self) -> None:
        self._started = 0
        self._results: list[RankResult] = []
        self._closed = asyncio.Event()

    async def report_start(self) -> None:
        self._started += 1

    async def report_result(self, result: RankResult) -> None:
        self._results.append(result)

    async def close(self) -> tuple[int, list[RankResult]]:
        """End the trainer, and return the number of ranks that started and their results."""
        self._closed.set()
        return self._started, self._results

    async def wait_until_closed(self) -> None:
        await self._closed.wait()


def _run_rank(config: dict[str, Any]) -> None:
    import torch
    import torch.distributed as dist

    from surg.execution.worker_group import join_process_group

    collector = config["broker"]
    device = torch.device("cpu")
    if config["resources"].gpus:
        from ray.train.torch import get_device

        device = get_device()
        torch.cuda.set_device(device)
    ray.get(collector.report_start.remote())
    join_process_group(device)
    dist.all_reduce(torch.zeros(1, device=device))  # the first call opens the connections

    size = dist.get_world_size()
    expected_sum = size * (size + 1) / 2  # the ranks contribute 1, 2, ..., size
    values = torch.full((MESSAGE_FLOATS,), dist.get_rank() + 1.0, device=device)
    started = time.perf_counter()
    dist.all_reduce(values)
    correct = bool((values == expected_sum).all())  # on a GPU, this waits for the result
    seconds = time.perf_counter() - started

    result = RankResult(current_node_id(), str(dist.get_backend()), correct, seconds)
    ray.get(collector.report_result.remote(result))
    dist.destroy_process_group()
