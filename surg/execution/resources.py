"""What each worker takes, and how many the cluster can hold."""

import math
from dataclasses import dataclass

from surg.errors import UserError

Resources = dict[str, float]  # of one node, by Ray's names

CORES_PER_CPU_WORKER = 8  # beyond this, a small convolution gains little from more threads
CORES_PER_GPU = 4
LIGHT_GPU_SHARE = 0.25
MOST_WORKERS = 64  # by default; docs/clusters.md says where one driver stops scaling


@dataclass(frozen=True, kw_only=True)
class ResourceRequest:
    gang: int = 1  # the most ranks that a stage asks for
    light: bool = False  # trials differ in light stages alone
    gpu_share: float | None = None
    concurrency: int | None = None


@dataclass(frozen=True)
class WorkerResources:
    cpus: int  # of each worker
    gpus: float

    def slots(self, nodes: list[Resources]) -> int:
        wanted = {name: size for name, size in (("CPU", self.cpus), ("GPU", self.gpus)) if size}
        return sum(
            min(math.floor(node.get(name, 0) / size + 1e-9) for name, size in wanted.items())
            for node in nodes
        )


def choose_worker_resources(nodes: list[Resources], demand: ResourceRequest) -> WorkerResources:
    """Refuses at once what the cluster can never hold: Ray would wait for ever."""
    with_gpus = [node for node in nodes if node.get("GPU")]
    if with_gpus and demand.gpu_share != 0:
        share = demand.gpu_share or (LIGHT_GPU_SHARE if demand.light and demand.gang == 1 else 1)
        if share < 1 and demand.gang > 1:
            raise UserError("Each of --workers needs a whole GPU. Leave out --gpu-share.")
        cores = min(CORES_PER_GPU, *(node.get("CPU", 0) / node["GPU"] for node in with_gpus))
        shape = WorkerResources(int(cores * share), share)
    elif demand.gpu_share:
        raise UserError("--gpu-share asks for a GPU, and the cluster has none. Leave it out.")
    else:
        smallest = min((int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1), default=1)
        shapes = [
            WorkerResources(cores, 0) for cores in range(min(smallest, CORES_PER_CPU_WORKER), 0, -1)
        ]
        wanted = max(demand.gang, demand.concurrency or 1)
        shape = next((shape for shape in shapes if shape.slots(nodes) >= wanted), shapes[-1])
    if (slots := shape.slots(nodes)) < demand.gang:
        raise UserError(
            f"Training needs {demand.gang} worker(s), and the cluster can never hold more than "
            f"{slots}, with a {'GPU' if shape.gpus else 'core'} each. Lower --workers or add nodes."
        )
    return shape


def cluster_nodes() -> list[Resources]:
    """The nodes that there are or, if more, those that an autoscaler may start."""
    import ray
    from ray._private.state import state

    alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    config = state.get_cluster_config()
    possible = [
        dict(group.resources)
        for group in (config.node_group_configs if config else [])
        for _ in range(MOST_WORKERS if group.max_count < 0 else min(group.max_count, 1024))
    ]
    return max(
        alive, possible, key=lambda nodes: [sum(n.get(r, 0) for n in nodes) for r in ("GPU", "CPU")]
    )
