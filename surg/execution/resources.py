"""Chooses each worker's cores and GPU share, and counts how many workers a cluster holds."""

import math
from dataclasses import dataclass

from surg.errors import UserError

Resources = dict[str, float]  # of one node, by Ray's names, such as "CPU" and "GPU"

MAX_CORES_PER_CPU_WORKER = 8  # beyond this, a small convolution gains little from more threads
MAX_CORES_PER_GPU = 4
LIGHT_GPU_SHARE = 0.25
MAX_WORKERS = 64  # by default; docs/clusters.md says where one driver stops scaling


@dataclass(frozen=True, kw_only=True)
class ResourceRequest:
    """What a sweep asks of a cluster."""

    group_size: int = 1  # the most workers that any stage trains on
    light: bool = False  # trials differ only in light stages, so several can share a GPU
    gpu_share: float | None = None
    concurrency: int | None = None


@dataclass(frozen=True)
class WorkerResources:
    """The cores and the share of a GPU that each worker gets."""

    cpus: int
    gpus: float

    def count_slots(self, nodes: list[Resources]) -> int:
        """Count how many such workers fit on these nodes."""
        return sum(self._count_slots_on(node) for node in nodes)

    def _count_slots_on(self, node: Resources) -> int:
        limits = []
        if self.cpus:
            limits.append(int(node.get("CPU", 0)) // self.cpus)
        if self.gpus:
            # A share cannot span two devices. The margin absorbs rounding in shares like 0.1.
            workers_per_gpu = math.floor(1 / self.gpus + 1e-9)
            limits.append(int(node.get("GPU", 0)) * workers_per_gpu)
        return min(limits)

    def bundle(self) -> Resources:
        """Return these resources by Ray's names."""
        return {name: amount for name, amount in [("CPU", self.cpus), ("GPU", self.gpus)] if amount}


def choose_worker_resources(nodes: list[Resources], request: ResourceRequest) -> WorkerResources:
    """Return the resources to give each worker.

    Raises:
        UserError: The cluster can never hold the request. Ray itself would wait forever.
    """
    gpu_nodes = [node for node in nodes if node.get("GPU")]
    if gpu_nodes and request.gpu_share != 0:
        resources = _choose_for_gpus(gpu_nodes, request)
    elif request.gpu_share:
        raise UserError("--gpu-share asks for a GPU, and the cluster has none. Leave it out.")
    else:
        resources = _choose_for_cpus(nodes, request)

    slots = resources.count_slots(nodes)
    if slots < request.group_size:
        unit = "GPU" if resources.gpus else "core"
        raise UserError(
            f"Training needs {request.group_size} worker(s), and the cluster can never hold more "
            f"than {slots}, with a {unit} each. Lower --workers or add nodes."
        )
    return resources


def _choose_for_gpus(gpu_nodes: list[Resources], request: ResourceRequest) -> WorkerResources:
    default_share = LIGHT_GPU_SHARE if request.light and request.group_size == 1 else 1
    share = request.gpu_share or default_share
    if share < 1 and request.group_size > 1:
        raise UserError("Each of --workers needs a whole GPU. Leave out --gpu-share.")
    fewest_cores_per_gpu = min(node.get("CPU", 0) / node["GPU"] for node in gpu_nodes)
    cores_per_gpu = min(MAX_CORES_PER_GPU, fewest_cores_per_gpu)
    return WorkerResources(cpus=int(cores_per_gpu * share), gpus=share)


def _choose_for_cpus(nodes: list[Resources], request: ResourceRequest) -> WorkerResources:
    """Return the largest worker of which enough fit, or else a worker with one core."""
    node_cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    max_cores = min(min(node_cores, default=1), MAX_CORES_PER_CPU_WORKER)
    workers_wanted = max(request.group_size, request.concurrency or 1)
    for cores in range(max_cores, 1, -1):
        resources = WorkerResources(cpus=cores, gpus=0)
        if resources.count_slots(nodes) >= workers_wanted:
            return resources
    return WorkerResources(cpus=1, gpus=0)
