"""A test all-reduce for the smoke job, on a worker group that is started as a sweep starts one."""

import asyncio
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray

from surg.execution.autoscaling import ONE_CORE, live_resources, wait_for_nodes
from surg.execution.nodes import (
    DriverSettings,
    current_node_id,
    node_selector,
    root_cause,
)
from surg.execution.resources import (
    MAX_WORKERS,
    ResourceRequest,
    WorkerResources,
)
from surg.execution.trainers import WorkerConfig, run_trainer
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


def choose_worker_group(workers: int | None, timeout_seconds: float) -> tuple[int, WorkerResources]:
    """Return the number of workers, and the resources of each.

    By default the group fills the live nodes. If there are none, an autoscaler is asked for two.
    """
    has_nodes = ONE_CORE.count_slots(live_resources()) > 0
    group_size = workers or (1 if has_nodes else 2)
    request = ResourceRequest(group_size=group_size, concurrency=None if workers else 2)
    resources = wait_for_nodes(request, timeout_seconds)
    return workers or min(resources.count_slots(live_resources()), MAX_WORKERS), resources


def run_all_reduce(
    settings: DriverSettings, workers: int | None, timeout_seconds: float
) -> AllReduceResult:
    """Run one all-reduce on a new worker group, and return how far its ranks got."""
    size, resources = choose_worker_group(workers, timeout_seconds)
    on_driver_node = ray.remote(num_cpus=0, label_selector=node_selector(settings.node_id))
    collector: Any = on_driver_node(_ResultCollector).remote()
    config = WorkerConfig(collector, 0, size, resources, settings)
    cancelled = threading.Event()
    errors: list[str] = []

    def train(scratch: Path) -> None:
        try:
            run_trainer(_run_rank, config, scratch, cancelled)
        except Exception as error:  # Train wraps every way of losing a worker
            errors.append(root_cause(error))

    with TemporaryDirectory(dir=state_folder("scratch"), ignore_cleanup_errors=True) as scratch:
        trainer = threading.Thread(target=train, args=(Path(scratch),), daemon=True)
        trainer.start()
        trainer.join(timeout_seconds)
        cause = errors[0] if errors else f"timed out after {timeout_seconds:g} s"
        cancelled.set()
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


def _run_rank(config: WorkerConfig) -> None:
    import torch
    import torch.distributed as dist

    from surg.execution.device import open_device
    from surg.execution.worker_group import join_process_group

    collector = config.broker
    device = open_device(config.resources)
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
