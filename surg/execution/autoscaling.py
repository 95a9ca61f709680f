"""Shows an autoscaler which workers a sweep wants, and waits for their nodes.

A driver cannot ask which nodes an autoscaler may start. It can only leave placement groups
pending, and see what comes. Unlike `request_resources`, those end with a killed driver.
"""

import math
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray.util.placement_group import PlacementGroup

from surg.errors import UserError
from surg.execution.local import LOCAL_LABEL, ray_program
from surg.execution.nodes import live_nodes
from surg.execution.resources import (
    ResourceRequest,
    Resources,
    WorkerResources,
    choose_worker_resources,
)
from surg.progress import console

LAUNCH_SECONDS = 20.0  # by then an autoscaler, which acts every five seconds, has begun a launch
BOOT_TIMEOUT_SECONDS = 900.0
NODE_GROUP_LABEL = "ray.io/node-group"  # `ray up` and KubeRay put it on every node
ONE_GPU = WorkerResources(cpus=0, gpus=1)
ONE_CORE = WorkerResources(cpus=1, gpus=0)


class NodesLateError(UserError):
    """The time for waiting ran out before the nodes had started."""


def live_resources() -> list[Resources]:
    """Return the resources of each live node."""
    return [node.resources for node in live_nodes()]


def has_label(name: str) -> bool:
    """Return whether any node of the cluster has this label."""
    return any(name in node["Labels"] for node in ray.nodes())


@contextmanager
def demand(resources: WorkerResources, size: int) -> Iterator[PlacementGroup]:
    """Ask the cluster for room for a group of workers, for the length of the block."""
    group = ray.util.placement_group([resources.bundle()] * size)
    try:
        yield group
    finally:
        ray.util.remove_placement_group(group)


def wait_for_nodes(request: ResourceRequest, timeout_seconds: float = math.inf) -> WorkerResources:
    """Wait until the cluster can hold the request, and return each worker's resources.

    Raises:
        UserError: It cannot, and no autoscaler adds the nodes. Ray itself would wait forever.
    """
    deadline = time.monotonic() + min(timeout_seconds, BOOT_TIMEOUT_SECONDS)
    if not has_label(LOCAL_LABEL):
        for smallest_worker in _devices_to_try(request):
            if _grow_to_hold(smallest_worker, request.group_size, deadline):
                break
    return choose_worker_resources(live_resources(), request)


def _devices_to_try(request: ResourceRequest) -> list[WorkerResources]:
    """Return the kinds of worker to ask for, best first."""
    nodes = live_resources()
    if request.gpu_share == 0:
        return [ONE_CORE]
    if request.gpu_share or ONE_GPU.count_slots(nodes):
        return [ONE_GPU]
    may_add_gpus = has_label(NODE_GROUP_LABEL) or not ONE_CORE.count_slots(nodes)
    return [ONE_GPU, ONE_CORE] if may_add_gpus else [ONE_CORE]


def _grow_to_hold(resources: WorkerResources, size: int, deadline: float) -> bool:
    """Ask for nodes until the cluster holds these workers. Return False if none is coming."""
    if resources.count_slots(live_resources()) >= size:
        return True
    wanted = f"{size} {'GPU' if resources.gpus else 'CPU'} worker(s)"
    console.print(f"Asking the cluster for {wanted}")
    last_launch_seen = time.monotonic()
    with demand(resources, size) as group:
        while not group.wait(2) and resources.count_slots(live_resources()) < size:
            if time.monotonic() > deadline:
                raise NodesLateError(f"No nodes for {wanted} started in time. See `ray status`.")
            if _is_launching_nodes():
                last_launch_seen = time.monotonic()
            elif time.monotonic() > last_launch_seen + LAUNCH_SECONDS:
                console.print(f"No autoscaler is adding nodes for {wanted}")
                return False
    return True


def _is_launching_nodes() -> bool:
    """Return whether a node may be on its way. Of Ray's interfaces, only `ray status` tells."""
    address = ray.get_runtime_context().gcs_address
    command = [ray_program(), "status", f"--address={address}"]
    status = subprocess.run(command, capture_output=True, text=True, timeout=120)
    return status.returncode == 0 and "(no pending nodes)" not in status.stdout
