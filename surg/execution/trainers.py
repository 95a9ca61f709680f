"""Runs one `TorchTrainer`, which serves a sweep's trials and ends with the sweep."""

import gc
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.execution.callback import ControllerCallback, WorkerGroupCallback
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.util.placement_group import PlacementGroup

from surg.execution.nodes import DriverSettings
from surg.execution.resources import WorkerResources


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


class _KillWhenBrokerCloses(ControllerCallback, WorkerGroupCallback):
    """Kills the trainer's controller when the sweep ends.

    Train aborts a run only from a main thread, so a busy or unplaced run would outlast the sweep.
    """

    def __init__(self, broker: Any, memory_tag: int) -> None:
        self._broker = broker
        self._memory_tag = memory_tag
        self._group_count = 0  # of placement groups that the controller has begun to create

    def after_controller_start(self, train_run_context: Any) -> None:
        controller = ray.get_runtime_context().current_actor
        closed = self._broker.wait_until_closed.remote()
        self._may_start = threading.Lock()

        def kill_when_closed() -> None:
            ray.wait([closed])
            # A group that appeared after the driver's clean-up would keep its GPU.
            self._may_start.acquire()
            while len(_placement_groups(self._memory_tag)) < self._group_count:
                time.sleep(0.01)
            ray.kill(controller)  # Ray then ends its workers too

        threading.Thread(target=kill_when_closed, daemon=True).start()

    def before_worker_group_start(self, worker_group_context: Any) -> None:
        with self._may_start:
            self._group_count += 1


class _NoDatasets(WorkerGroupCallback):
    """Skips the actor that shards Ray datasets, since frames come from the stage cache."""

    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
        return {"dataset_shard_provider": [None] * len(workers)}


class _PlacementGroupOnlyPolicy(FixedScalingPolicy):
    """Asks an autoscaler for nodes only through the workers' placement group.

    Train would also start an actor to ask, which takes a second, and whose request outlasts a
    killed trainer.
    """

    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass


def _worker_loop(config: dict[str, Any]) -> None:
    config["settings"].apply()
    # Only a worker should pay for these imports. They create a million long-lived objects, which
    # the garbage collector need never visit.
    gc.disable()
    from surg.execution import worker, worker_group

    gc.freeze()
    gc.enable()
    serve = worker_group.serve if config["size"] > 1 else worker.serve
    serve(config["broker"], config["worker_id"], config["resources"])


def run_trainer(
    broker: Any,
    worker_id: int,
    size: int,
    resources: WorkerResources,
    settings: DriverSettings,
    scratch: Path,
    loop: Callable[[dict[str, Any]], None] = _worker_loop,
) -> None:
    """Run `loop` on `size` workers until they return. Raise if one of them is lost."""
    from ray.train.torch import TorchTrainer

    class Trainer(TorchTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            # The cleaner is a detached actor, which without a dashboard never ends or cleans.
            unwanted = (PlacementGroupCleanerCallback, DatasetsCallback)
            defaults = super()._create_default_callbacks()  # type: ignore[misc]
            wanted = [callback for callback in defaults if not isinstance(callback, unwanted)]
            return [_NoDatasets(), *wanted]

        def _initialize_and_run_controller(self, **kwargs: Any) -> Any:
            scaling_config = kwargs["scaling_policy"].scaling_config
            kwargs["scaling_policy"] = _PlacementGroupOnlyPolicy(scaling_config)
            return super()._initialize_and_run_controller(**kwargs)  # type: ignore[misc]

    # Train does not name its placement group, so a small, random memory request identifies it.
    memory_tag = 2**20 + secrets.randbelow(2**22)
    config = {
        "settings": settings,
        "size": size,
        "broker": broker,
        "worker_id": worker_id,
        "resources": resources,
    }
    try:
        Trainer(
            loop,
            train_loop_config=config,
            torch_config=_NoProcessGroupConfig(),  # type: ignore[arg-type]
            scaling_config=ScalingConfig(
                num_workers=size,
                use_gpu=resources.gpus > 0,
                resources_per_worker={
                    "CPU": resources.cpus,
                    "GPU": resources.gpus,
                    "memory": memory_tag,
                },
            ),
            run_config=RunConfig(
                name=f"worker-{worker_id}",
                storage_path=str(scratch),
                callbacks=[_KillWhenBrokerCloses(broker, memory_tag)],  # type: ignore[list-item]
            ),
        ).fit()
    finally:
        for group in _placement_groups(memory_tag):
            ray.util.remove_placement_group(group)


def _placement_groups(memory_tag: int) -> list[PlacementGroup]:
    """Return a trainer's placement groups, including those that it has removed."""
    return [
        PlacementGroup(ray.PlacementGroupID(bytes.fromhex(hex_id)))
        for hex_id, group in ray.util.placement_group_table().items()
        if group["bundles"][0].get("memory") == memory_tag
    ]
