"""The loop of a Ray Train worker that is one rank of a data-parallel stage.

Rank 0 runs the plan, holds the leases and commits to the cache. It broadcasts each stage that it
starts. The other ranks compute that stage with it, and discard their outputs.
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
from surg.execution.task import Outcome, Task, Validation
from surg.execution.trainers import WorkerConfig
from surg.execution.worker import WorkerRunner, make_pruner, outcome_from_error, plan_task, run_task
from surg.home import state_folder
from surg.pipeline.runner import Runner
from surg.training.distributed import RankLostError, broadcast_object, is_rank_zero

# Ranks wait for one another while one of them saves, uploads or scores.
COLLECTIVE_TIMEOUT = timedelta(hours=1)


class WorkerGroupRunner(WorkerRunner):
    """A runner that, on rank 0, broadcasts each stage and each of Tune's decisions."""

    def run_stage(self, node: Node, job: BaseJob) -> None:
        if is_rank_zero():
            checkpoint = job.checkpoint.read_bytes() if job.checkpoint.exists() else None
            manifests = {role: entry.manifest for role, entry in job.parents.items()}
            broadcast_object((node.name, manifests, checkpoint))
        try:
            super().run_stage(node, job)
        except DamagedEntryError as error:  # the ranks are out of step now, so all start again
            self.cache.discard(error.entry)
            raise RankLostError(str(error)) from error

    def should_stop(self, validation: Validation) -> bool:
        return bool(broadcast_object(is_rank_zero() and super().should_stop(validation)))


def serve(config: WorkerConfig, device: torch.device) -> None:
    """Run one of the broker's tasks, together with the group's other ranks."""
    broker, worker_id = config.broker, config.worker_id
    runner = WorkerGroupRunner(config, device)
    join_process_group(device)
    task = None
    if is_rank_zero():
        task = ray.get(broker.request_group_task.remote(worker_id, config.size))
    task = broadcast_object(task)
    if task is None:
        return
    if is_rank_zero():
        outcome: Outcome | None = run_task(runner, task, runner.should_stop)
    else:
        outcome = _follow_rank_zero(runner, task)
    if outcome is not None:
        ray.get(broker.finish.remote(worker_id, outcome))
        if outcome.error:
            raise RuntimeError(outcome.error)  # Train then ends the ranks that wait for this one
    if is_rank_zero():
        broadcast_object(None)  # no more stages
    dist.destroy_process_group()


def _follow_rank_zero(runner: WorkerGroupRunner, task: Task) -> Outcome | None:
    """Compute each stage that rank 0 broadcasts. Return an outcome only if this rank fails."""
    try:
        _, _, plan = plan_task(task)
        nodes = {node.name: node for node in plan}
        while message := broadcast_object(None):
            name, manifests, checkpoint = message
            pruner = make_pruner(name, task.validate_at.get(name, []), runner.should_stop)
            _compute_and_discard(runner, nodes[name], manifests, checkpoint, pruner)
    except RankLostError:
        raise
    except Exception as error:
        return outcome_from_error(error)
    return None


def _compute_and_discard(
    runner: Runner,
    node: Node,
    manifests: dict[str, Any],
    checkpoint: bytes | None,
    pruner: Pruner,
) -> None:
    cache = runner.cache
    parents = {
        role: CacheEntry(cache.root / manifest.key, manifest, cache.storage)
        for role, manifest in manifests.items()
    }
    with TemporaryDirectory(dir=state_folder("scratch")) as scratch:
        Path(scratch, VIEWS).mkdir()
        job = BaseJob(
            name=node.name,
            parents=parents,
            folder=Path(scratch),
            checkpoint=Path(scratch, "checkpoint"),
            report=runner.report,
            pruner=pruner,
        )
        if checkpoint:
            job.checkpoint.write_bytes(checkpoint)
        with suppress(PrunedError):  # rank 0 reports it
            runner.run_stage(node, job)


def join_process_group(device: torch.device) -> None:
    """Form the ranks' process group, with NCCL on GPUs and Gloo on CPUs.

    Rank 0 opens the store's socket itself, so that it listens on one address only.
    """
    context = get_context()
    rank = context.get_world_rank()
    size = context.get_world_size()
    listener = socket.create_server((ray.util.get_node_ip_address(), 0)) if rank == 0 else None
    host, port = broadcast_from_rank_zero(listener.getsockname() if listener else None)
    descriptor = listener.detach() if listener else None
    store = dist.TCPStore(host, port, size, is_master=rank == 0, master_listen_fd=descriptor)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT
    )
