"""One `TorchTrainer`, set up to serve a sweep and to end with it."""

import gc
import secrets
import threading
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
    """Train aborts a run only from a main thread, and a busy or unplaced one would outlast us."""

    def __init__(self, broker: Any) -> None:
        self._broker = broker

    def after_controller_start(self, train_run_context: Any) -> None:
        controller, closed = (
            ray.get_runtime_context().current_actor,
            self._broker.until_closed.remote(),
        )

        def end() -> None:
            ray.wait([closed])
            ray.kill(controller)  # Ray then ends its workers too

        threading.Thread(target=end, daemon=True).start()


class _NoDatasets(WorkerGroupCallback):
    """Frames come from the stage cache, so Train need not start an actor to shard datasets."""

    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
        return {"dataset_shard_provider": [None] * len(workers)}


class _PlacementAlone(FixedScalingPolicy):
    """The workers' placement group tells an autoscaler what is wanted. Train would also start
    an actor to say so, which takes a second, and whose request outlasts a killed trainer."""

    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass


def _serve(config: dict[str, Any]) -> None:
    config.pop("settings").apply()
    gc.disable()  # torch is a million long-lived objects, which no collection need ever visit
    from surg.execution import (
        worker,  # only a worker should pay for these imports
        worker_group,
    )

    gc.freeze()
    gc.enable()
    (worker_group.serve if config.pop("size") > 1 else worker.serve)(**config)


def run_trainer(
    broker: Any,
    worker: int,
    size: int,
    shape: WorkerResources,
    settings: DriverSettings,
    scratch: Path,
    loop: Callable[[dict[str, Any]], None] = _serve,
) -> None:
    """Returns when its workers have been released, and raises if one is lost."""
    from ray.train.torch import TorchTrainer

    class Trainer(TorchTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            # That cleaner is a detached actor, which without a dashboard never ends or cleans.
            unwanted = (PlacementGroupCleanerCallback, DatasetsCallback)
            every = super()._create_default_callbacks()  # type: ignore[misc]
            return [_NoDatasets(), *(each for each in every if not isinstance(each, unwanted))]

        def _initialize_and_run_controller(self, **parts: Any) -> Any:
            parts["scaling_policy"] = _PlacementAlone(parts["scaling_policy"].scaling_config)
            return super()._initialize_and_run_controller(**parts)  # type: ignore[misc]

    # Train does not name its placement group, so a few unique bytes of memory mark it as ours.
    mark = 2**20 + secrets.randbelow(2**22)
    config = {
        "settings": settings,
        "size": size,
        "broker": broker,
        "worker": worker,
        "shape": shape,
    }
    try:
        Trainer(
            loop,
            train_loop_config=config,
            torch_config=_OwnProcessGroup(),  # type: ignore[arg-type]
            scaling_config=ScalingConfig(
                num_workers=size,
                use_gpu=shape.gpus > 0,
                resources_per_worker={"CPU": shape.cpus, "GPU": shape.gpus, "memory": mark},
            ),
            run_config=RunConfig(
                name=f"worker-{worker}",
                storage_path=str(scratch),
                callbacks=[_EndWithSweep(broker)],  # type: ignore[list-item]
            ),
        ).fit()
    finally:
        for group_id, group in ray.util.placement_group_table().items():
            if group["state"] != "REMOVED" and group["bundles"][0].get("memory") == mark:
                identity = ray.PlacementGroupID(bytes.fromhex(group_id))
                ray.util.remove_placement_group(PlacementGroup(identity))
