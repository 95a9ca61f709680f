"""The smoke job: what a sweep needs of a cluster, tried the way that a sweep will use it."""

import asyncio
import os
import shutil
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray
from pyarrow import fs

from surg.data.findings import counted
from surg.doctor.installation import CHECKS, SHOWN_PACKAGES, CheckResult, Checks, examine
from surg.engine.storage import VARIABLE, Storage, shared_storage
from surg.errors import UserError
from surg.execution.nodes import DriverSettings
from surg.execution.resources import (
    MOST_WORKERS,
    ResourceRequest,
    Resources,
    WorkerResources,
    choose_worker_resources,
    cluster_nodes,
)
from surg.execution.trainers import run_trainer
from surg.home import state_folder, surg_home
from surg.redact import without_credentials

DRIVER_TOPICS = ("shared storage", "studies", "tracking")
REDUCED_FLOATS = 2**22  # 16 MB: a wrong MTU or a small /dev/shm lets small messages through
SECONDS_TO_CLOSE = 20

MEND_CUDA = (
    "Give the node an NVIDIA driver for torch's CUDA version, and pass its GPUs to the container."
)
MEND_SHARING = (
    f"Set {VARIABLE} to a folder or bucket that all nodes share, and give this node its mount or "
    "credentials. For an instance role, set AWS_EC2_METADATA_DISABLED=false."
)
MEND_VERSIONS = "Give every node the same image or environment."
MEND_NODE = "Install surg there, and end the jobs that hold its GPUs."
MEND_PLACEMENT = (
    "End the jobs that hold the nodes, and see `ray status`. If nodes are still starting, raise "
    "--timeout."
)
MEND_NETWORK = (
    "Open all ports between the nodes, name their common interface in NCCL_SOCKET_IFNAME and "
    "GLOO_SOCKET_IFNAME, and give containers 1 GB of /dev/shm. NCCL_DEBUG=INFO says more."
)


def examine_cluster(workers: int | None, seconds: float) -> dict[str, CheckResult]:
    """Each failure is a finding, so that one run shows all that is to mend."""
    findings = examine({topic: CHECKS[topic] for topic in DRIVER_TOPICS})
    if findings["shared storage"].state == "problem":
        return findings  # every node would fail for this one cause
    settings = DriverSettings()
    # Before the nodes, since its demand makes an autoscaler start some.
    all_reduce = partial(_check_all_reduce, settings, workers, seconds)
    findings |= examine({"all-reduce": (all_reduce, MEND_PLACEMENT)})
    return findings | _examine_nodes(settings, seconds)


def _alive_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def plan_gang(
    alive: list[Resources], possible: list[Resources], workers: int | None
) -> tuple[int, WorkerResources]:
    """By default it fills the live nodes, or asks an autoscaler for two workers."""
    if workers:
        return workers, choose_worker_resources(possible, ResourceRequest(gang=workers))
    shape = choose_worker_resources(possible, ResourceRequest(concurrency=2))
    return min(max(shape.slots(alive), 2), shape.slots(possible), MOST_WORKERS), shape


@dataclass(frozen=True)
class Reduction:
    node: str
    backend: str
    correct: bool
    seconds: float


class _Roll:
    """Where the ranks sign in and report. It stands in for a sweep's broker."""

    def __init__(self) -> None:
        self._started = 0
        self._reductions: list[Reduction] = []
        self._closed = asyncio.Event()

    async def sign_in(self) -> None:
        self._started += 1

    async def report(self, reduction: Reduction) -> None:
        self._reductions.append(reduction)

    async def close(self) -> tuple[int, list[Reduction]]:
        self._closed.set()
        return self._started, self._reductions

    async def until_closed(self) -> None:
        await self._closed.wait()


def _reduce(config: dict[str, Any]) -> None:
    import torch
    import torch.distributed as dist

    from surg.execution.worker_group import join_group

    roll, device = config["broker"], torch.device("cpu")
    if config["shape"].gpus:
        from ray.train.torch import get_device

        torch.cuda.set_device(device := get_device())
    ray.get(roll.sign_in.remote())
    join_group(device)
    size = dist.get_world_size()
    dist.all_reduce(torch.zeros(1, device=device))  # the first one makes the connections
    values = torch.full((REDUCED_FLOATS,), dist.get_rank() + 1.0, device=device)
    started = time.perf_counter()
    dist.all_reduce(values)
    correct = bool((values == size * (size + 1) / 2).all())
    node, seconds = ray.get_runtime_context().get_node_id(), time.perf_counter() - started
    ray.get(roll.report.remote(Reduction(node, str(dist.get_backend()), correct, seconds)))
    dist.destroy_process_group()


def _check_all_reduce(settings: DriverSettings, workers: int | None, seconds: float) -> CheckResult:
    alive = [node["Resources"] for node in _alive_nodes()]
    size, shape = plan_gang(alive, cluster_nodes(), workers)
    here = {"ray.io/node-id": settings.node}
    roll: Any = ray.remote(num_cpus=0, label_selector=here)(_Roll).remote()
    errors: list[str] = []

    def train(scratch: Path) -> None:
        try:
            run_trainer(roll, 0, size, shape, settings, scratch, _reduce)
        except Exception as error:  # Train wraps the cause, which ends its message
            errors.append(str(error).strip().rpartition("\n")[2])

    with TemporaryDirectory(dir=state_folder("scratch"), ignore_cleanup_errors=True) as scratch:
        trainer = threading.Thread(target=train, args=(Path(scratch),), daemon=True)
        trainer.start()
        trainer.join(seconds)
        cause = errors[0] if errors else f"no more after {seconds:g} s"
        started, reductions = ray.get(roll.close.remote())
        trainer.join(SECONDS_TO_CLOSE)
    return judge_all_reduce(size, started, reductions, cause)


def judge_all_reduce(
    size: int, started: int, reductions: list[Reduction], cause: str
) -> CheckResult:
    workers = counted(size, "worker")
    if started < size:
        mend = f"Mend the nodes' problems below, if any. {MEND_PLACEMENT}"
        return CheckResult("problem", f"{started} of {workers} started: {cause}", mend)
    if len(reductions) < size:
        return CheckResult(
            "problem", f"{len(reductions)} of {workers} finished: {cause}", MEND_NETWORK
        )
    if not all(reduction.correct for reduction in reductions):
        mend = "Try NCCL_P2P_DISABLE=1, and have the GPUs and their links tested."
        return CheckResult("problem", f"{workers} got a wrong sum", mend)
    nodes = counted(len({reduction.node for reduction in reductions}), "node")
    slowest = max(reduction.seconds for reduction in reductions)
    found = (
        f"{reductions[0].backend}, {workers} on {nodes}, "
        f"{REDUCED_FLOATS * 4 / 2**20:.0f} MB in {slowest * 1000:.0f} ms"
    )
    if size == 1:
        return CheckResult(
            "warning", found, "One worker tests no link. Run again with two or more."
        )
    return CheckResult("ok", found)


def _common_storage() -> Storage:
    """Without SURG_STORAGE, the nodes must share the driver's home."""
    return shared_storage() or Storage(fs.LocalFileSystem(), str(surg_home()), str(surg_home()))


def _versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in ("surg", *SHOWN_PACKAGES)}


def _check_versions(expected: dict[str, str]) -> CheckResult:
    differing = [
        f"{name} is {version}, and {expected[name]} on the driver"
        for name, version in _versions().items()
        if version != expected[name]
    ]
    if differing:
        raise UserError("; ".join(differing))
    return CheckResult("ok", "as on the driver")


def _check_cuda(gpus: int) -> CheckResult:
    if not gpus:
        if shutil.which("nvidia-smi"):
            mend = "If it should train, pass its GPUs to the container or the Slurm job."
            return CheckResult("warning", "an NVIDIA driver, but Ray has no GPU here", mend)
        return CheckResult("ok", "no GPU")
    import torch

    if (seen := torch.cuda.device_count()) < gpus:
        raise UserError(
            f"Ray has {counted(gpus, 'GPU')}, and torch {torch.__version__} sees {seen}"
        )
    for index in range(gpus):  # a convolution needs cuDNN, and kernels built for this GPU
        ones = torch.ones(1, 1, 3, 3, device=f"cuda:{index}")
        if torch.nn.functional.conv2d(ones, ones).item() != ones.numel():
            raise UserError(f"GPU {index} computed a wrong result")
    names = ", ".join(sorted({torch.cuda.get_device_name(index) for index in range(gpus)}))
    return CheckResult("ok", f"{gpus} × {names}, CUDA {torch.version.cuda}")


def _check_sharing(probe: str, node: str) -> CheckResult:
    storage = _common_storage()
    if (content := storage.read(f"{probe}/driver")) is None:
        raise UserError(f"what the driver wrote is not in {storage.uri}")
    storage.write(f"{probe}/{node}", content)
    return CheckResult("ok", f"reads and writes {storage.uri}")


def node_checks(node: str, gpus: int, versions: dict[str, str], probe: str) -> Checks:
    return {
        "versions": (partial(_check_versions, versions), MEND_VERSIONS),
        "CUDA": (partial(_check_cuda, gpus), MEND_CUDA),
        "disk": CHECKS["storage"],
        "shared storage": (partial(_check_sharing, probe, node), MEND_SHARING),
    }


def _examine_node(settings: DriverSettings, checks: Checks) -> dict[str, CheckResult]:
    settings.apply()
    return examine(checks)


def _examine_nodes(settings: DriverSettings, seconds: float) -> dict[str, CheckResult]:
    storage, probe, content = _common_storage(), f"probes/{uuid.uuid4().hex}", os.urandom(2**20)
    storage.write(f"{probe}/driver", content)
    task = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_examine_node)
    deadline, asked = time.monotonic() + seconds, {}
    findings: dict[str, CheckResult] = {}
    for node in _alive_nodes():
        identity, gpus = node["NodeID"], int(node["Resources"].get("GPU", 0))
        there = task.options(num_gpus=gpus, label_selector={"ray.io/node-id": identity})
        checks = node_checks(identity, gpus, _versions(), probe)
        asked[node["NodeName"], identity] = there.remote(settings, checks)
    try:
        for (address, identity), answer in sorted(asked.items()):
            found = _await_node(answer, deadline)
            sharing = found.get("shared storage")
            if sharing and sharing.state == "ok" and storage.read(f"{probe}/{identity}") != content:
                lost = "what it wrote did not reach the driver"
                found["shared storage"] = CheckResult("problem", lost, MEND_SHARING)
            findings |= {f"{address} ({identity[:6]}) {topic}": f for topic, f in found.items()}
    finally:
        with suppress(OSError):
            storage.remove_folder(probe)
    return findings


def _await_node(answer: Any, deadline: float) -> dict[str, CheckResult]:
    try:
        return dict(ray.get(answer, timeout=max(deadline - time.monotonic(), 0.1)))
    except ray.exceptions.RayError as error:
        cause = str(error).strip().rpartition("\n")[2]
        return {
            "node": CheckResult("problem", f"no answer: {without_credentials(cause)}", MEND_NODE)
        }
