"""Runs one `TorchTrainer`, which serves a sweep's trials and ends with the sweep."""

import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig

from surg.engine.sharing_probe import SharingProbe
from surg.execution.autoscaling import demand
from surg.execution.nodes import DriverSettings
from surg.execution.resources import WorkerResources

# Tune retries a lost worker's trial. A worker that Train restarted would not know of it.
NO_RESTARTS: dict[str, Any] = {"controller_failure_limit": 0, "max_preemption_failures": 0}


@dataclass(frozen=True)
class WorkerConfig:
    """What a trainer's workers are told when they start."""

    broker: Any  # the actor that they report to
    worker_id: int  # a worker group has one
    size: int
    resources: WorkerResources
    settings: DriverSettings
    probe: SharingProbe | None = None  # with which a worker checks that it sees the same files


class _SharedGpusBackend(Backend):
    share_cuda_visible_devices = True  # NCCL connects a node's GPUs directly only if it sees them


@dataclass
class _NoProcessGroupConfig(BackendConfig):
    """Starts no process group; a worker group forms its own.

    The one that Train forms would listen on every interface, even for one worker.
    """

    backend: str = "none"

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpusBackend


def run_trainer(
    loop: Callable[[WorkerConfig], None],
    config: WorkerConfig,
    scratch: Path,
    cancelled: threading.Event,
) -> None:
    """Wait for room, and run `loop` on each worker until it returns. Raise if a worker is lost."""
    from ray.train.torch import TorchTrainer

    # Train would wait too, but its wait cannot be cancelled.
    with demand(config.resources, config.size) as group:
        while not group.wait(1):
            if cancelled.is_set():
                return

    def run_worker() -> None:
        threading.Thread(target=_exit_when_closed, args=[config.broker], daemon=True).start()
        config.settings.apply()
        loop(config)

    TorchTrainer(
        run_worker,
        torch_config=_NoProcessGroupConfig(),  # type: ignore[arg-type]
        scaling_config=ScalingConfig(
            num_workers=config.size,
            use_gpu=config.resources.gpus > 0,
            resources_per_worker=config.resources.bundle(),
        ),
        run_config=RunConfig(
            name=f"worker-{uuid.uuid4().hex}",
            storage_path=str(scratch),
            failure_config=FailureConfig(**NO_RESTARTS),
        ),
    ).fit()


def _exit_when_closed(broker: Any) -> None:
    """End this worker with the sweep, even during a stage. Train then frees its resources."""
    ray.wait([broker.wait_until_closed.remote()])
    ray.kill(ray.get_runtime_context().current_actor)
