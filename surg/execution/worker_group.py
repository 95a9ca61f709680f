"""A Ray Train worker that is one rank of a data-parallel stage.

Rank 0 walks the plan, holds the leases and commits. The others compute what it names, and keep
nothing.
"""

import socket
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.train import get_context
from ray.train.collective import broadcast_from_rank_zero

from surg.engine.entry import VIEWS, CacheEntry, DamagedEntryError
from surg.engine.pruner import PrunedError, Pruner
from surg.engine.stage import BaseJob, Node
from surg.execution.resources import WorkerResources
from surg.execution.task import Outcome, Task
from surg.execution.worker import failed_outcome, plan_task, run_task, start_runner
from surg.home import state_folder
from surg.pipeline.runner import Runner
from surg.training.ranks import RankLostError, broadcast_object, is_rank_zero, world_size

# Ranks wait for one another while one of them saves, uploads or scores.
COLLECTIVE_TIMEOUT = timedelta(hours=1)


class WorkerGroupRunner(Runner):
    def run_stage(self, node: Node, job: BaseJob) -> None:
        if is_rank_zero():
            checkpoint = job.checkpoint.read_bytes() if job.checkpoint.exists() else None
            parents = {role: entry.manifest for role, entry in job.parents.items()}
            broadcast_object((node.name, parents, checkpoint, job.pruner))
        try:
            super().run_stage(node, job)
        except DamagedEntryError as error:  # the ranks are out of step now, so all start again
            self.cache.discard(error.entry)
            raise RankLostError(str(error)) from error


def serve(broker: Any, worker: int, shape: WorkerResources) -> None:
    runner = start_runner(WorkerGroupRunner, broker, shape)
    join_group(runner.workspace.device)
    runner.workers = world_size()
    task = broadcast_object(
        ray.get(broker.gang_task.remote(worker, world_size())) if is_rank_zero() else None
    )
    if task is None:
        return
    outcome = run_task(runner, task) if is_rank_zero() else _follow(runner, task)
    if outcome is not None:
        ray.get(broker.finish.remote(worker, outcome))
    if outcome is not None and outcome.error:
        raise RuntimeError(outcome.error)  # Train then ends the ranks that wait for this one
    if is_rank_zero():
        broadcast_object(None)
    dist.destroy_process_group()


def _follow(runner: Runner, task: Task) -> Outcome | None:
    """An outcome only if this rank fails."""
    try:
        nodes = {node.name: node for node in plan_task(task)[-1]}
        while order := broadcast_object(None):
            _follow_stage(runner, nodes, *order)
    except RankLostError:
        raise
    except Exception as error:
        return failed_outcome(error)
    return None


def _follow_stage(
    runner: Runner,
    nodes: dict[str, Node],
    name: str,
    manifests: dict[str, Any],
    checkpoint: bytes | None,
    pruner: Pruner | None,
) -> None:
    cache = runner.cache
    parents = {
        role: CacheEntry(cache.root / m.key, m, cache.storage) for role, m in manifests.items()
    }
    with TemporaryDirectory(dir=state_folder("scratch")) as scratch:
        Path(scratch, VIEWS).mkdir()
        job = BaseJob(
            name=name,
            parents=parents,
            folder=Path(scratch),
            checkpoint=Path(scratch, "checkpoint"),
            report=runner.report,
            pruner=pruner,
        )
        if checkpoint:
            job.checkpoint.write_bytes(checkpoint)
        with suppress(PrunedError):  # the leader reports it
            runner.run_stage(nodes[name], job)


def join_group(device: torch.device) -> None:
    """NCCL on GPUs, Gloo on CPUs. The ranks meet at a store that listens on one address only."""
    context = get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    listener = socket.create_server((ray.util.get_node_ip_address(), 0)) if rank == 0 else None
    host, port = broadcast_from_rank_zero(listener.getsockname() if listener else None)
    descriptor = listener.detach() if listener else None
    store = dist.TCPStore(host, port, size, rank == 0, master_listen_fd=descriptor)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT
    )
