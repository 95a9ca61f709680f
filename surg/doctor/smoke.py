"""The checks of the smoke job, which uses a cluster in the ways that a sweep will."""

import os
import shutil
import time
import uuid
from contextlib import suppress
from functools import partial
from importlib import metadata
from typing import Any

from pyarrow import fs

from surg.data.checks.findings import counted
from surg.doctor.checks import Check, CheckResult, run_checks
from surg.doctor.installation import INSTALLATION_CHECKS, MAIN_PACKAGES
from surg.engine.storage import VARIABLE, Storage, shared_storage
from surg.errors import UserError
from surg.execution.all_reduce import MESSAGE_MB, AllReduceResult, run_all_reduce
from surg.execution.nodes import (
    DriverSettings,
    NodeCallError,
    live_nodes,
    start_on_node,
    wait_for_result,
)
from surg.home import surg_home
from surg.redact import without_credentials

DRIVER_TOPICS = ("shared storage", "studies", "tracking")
PROBE_BYTES = 2**20

FIX_CUDA = (
    "Give the node an NVIDIA driver for torch's CUDA version, and pass its GPUs to the container."
)
FIX_SHARING = (
    f"Set {VARIABLE} to a folder or bucket that all nodes share, and give this node its mount or "
    "credentials. For an instance role, set AWS_EC2_METADATA_DISABLED=false."
)
FIX_VERSIONS = "Give every node the same image or environment."
FIX_NODE = "Install surg there, and end the jobs that hold its GPUs."
FIX_PLACEMENT = (
    "End the jobs that hold the nodes, and see `ray status`. If nodes are still starting, raise "
    "--timeout."
)
FIX_NETWORK = (
    "Open all ports between the nodes, name their common interface in NCCL_SOCKET_IFNAME and "
    "GLOO_SOCKET_IFNAME, and give containers 1 GB of /dev/shm. NCCL_DEBUG=INFO says more."
)


def check_cluster(workers: int | None, timeout_seconds: float) -> dict[str, CheckResult]:
    """Check the driver's servers, an all-reduce and every node, and return the results by topic."""
    results = run_checks({topic: INSTALLATION_CHECKS[topic] for topic in DRIVER_TOPICS})
    if results["shared storage"].state == "problem":
        return results  # every node would fail for this one cause
    settings = DriverSettings()

    def check_all_reduce() -> CheckResult:
        return describe_all_reduce(run_all_reduce(settings, workers, timeout_seconds))

    # The all-reduce comes before the nodes, since it makes an autoscaler start some.
    results |= run_checks({"all-reduce": Check(check_all_reduce, FIX_PLACEMENT)})
    return results | _check_nodes(settings, timeout_seconds)


def describe_all_reduce(result: AllReduceResult) -> CheckResult:
    """Report the first step at which an all-reduce failed, or else its speed."""
    workers = counted(result.size, "worker")
    if result.started < result.size:
        found = f"{result.started} of {workers} started: {result.failure_cause}"
        fix = f"Fix the nodes' problems below, if any. {FIX_PLACEMENT}"
        return CheckResult("problem", found, fix)
    if len(result.ranks) < result.size:
        found = f"{len(result.ranks)} of {workers} finished: {result.failure_cause}"
        return CheckResult("problem", found, FIX_NETWORK)
    if not all(rank.correct for rank in result.ranks):
        fix = "Try NCCL_P2P_DISABLE=1, and have the GPUs and their links tested."
        return CheckResult("problem", f"{workers} got a wrong sum", fix)

    backend = result.ranks[0].backend
    nodes = counted(len({rank.node_id for rank in result.ranks}), "node")
    slowest_ms = 1000 * max(rank.seconds for rank in result.ranks)
    found = f"{backend}, {workers} on {nodes}, {MESSAGE_MB} MB in {slowest_ms:.0f} ms"
    if result.size == 1:
        fix = "One worker tests no link. Run again with two or more."
        return CheckResult("warning", found, fix)
    return CheckResult("ok", found)


def _check_nodes(settings: DriverSettings, timeout_seconds: float) -> dict[str, CheckResult]:
    """Run `node_checks` on all live nodes at once. Each topic starts with its node's name."""
    storage = _common_storage()
    probe_folder = f"probes/{uuid.uuid4().hex}"
    content = os.urandom(PROBE_BYTES)
    storage.write(f"{probe_folder}/driver", content)
    deadline = time.monotonic() + timeout_seconds

    results: dict[str, CheckResult] = {}
    try:
        calls = []
        for node in sorted(live_nodes(), key=lambda node: (node.address, node.id)):
            gpus = int(node.resources.get("GPU", 0))
            checks = node_checks(node.id, gpus, installed_versions(), probe_folder)
            calls.append((node, start_on_node(node, settings, run_checks, checks, gpus=gpus)))

        for node, call in calls:
            node_results = _wait_for_node(call, deadline)
            sharing = node_results.get("shared storage")
            has_written = sharing is not None and sharing.state == "ok"
            if has_written and storage.read(f"{probe_folder}/{node.id}") != content:
                found = "what it wrote did not reach the driver"
                node_results["shared storage"] = CheckResult("problem", found, FIX_SHARING)
            for topic, result in node_results.items():
                results[f"{node.address} ({node.id[:6]}) {topic}"] = result
    finally:
        with suppress(OSError):
            storage.remove_folder(probe_folder)
    return results


def _wait_for_node(call: Any, deadline: float) -> dict[str, CheckResult]:
    """Return a node's results, or one problem if it does not answer by the deadline."""
    seconds_left = max(deadline - time.monotonic(), 0.1)
    try:
        return dict(wait_for_result(call, seconds_left))
    except NodeCallError as error:
        found = f"no answer: {without_credentials(str(error))}"
        return {"node": CheckResult("problem", found, FIX_NODE)}


def node_checks(
    node_id: str, gpus: int, driver_versions: dict[str, str], probe_folder: str
) -> dict[str, Check]:
    """Return the checks to run on one node, to which Ray has given `gpus` GPUs."""
    return {
        "versions": Check(partial(_check_versions, driver_versions), FIX_VERSIONS),
        "CUDA": Check(partial(_check_cuda, gpus), FIX_CUDA),
        "disk": INSTALLATION_CHECKS["storage"],
        "shared storage": Check(partial(_check_sharing, probe_folder, node_id), FIX_SHARING),
    }


def installed_versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in ("surg", *MAIN_PACKAGES)}


def _check_versions(driver_versions: dict[str, str]) -> CheckResult:
    differences = [
        f"{name} is {version}, and {driver_versions[name]} on the driver"
        for name, version in installed_versions().items()
        if version != driver_versions[name]
    ]
    if differences:
        raise UserError("; ".join(differences))
    return CheckResult("ok", "as on the driver")


def _check_cuda(gpus: int) -> CheckResult:
    if not gpus:
        if shutil.which("nvidia-smi"):
            fix = "If it should train, pass its GPUs to the container or the Slurm job."
            return CheckResult("warning", "an NVIDIA driver, but Ray has no GPU here", fix)
        return CheckResult("ok", "no GPU")
    import torch

    visible_gpus = torch.cuda.device_count()
    if visible_gpus < gpus:
        raise UserError(
            f"Ray has {counted(gpus, 'GPU')}, and torch {torch.__version__} sees {visible_gpus}"
        )
    for index in range(gpus):  # a convolution needs cuDNN, and kernels built for this GPU
        ones = torch.ones(1, 1, 3, 3, device=f"cuda:{index}")
        if torch.nn.functional.conv2d(ones, ones).item() != ones.numel():
            raise UserError(f"GPU {index} computed a wrong result")
    names = ", ".join(sorted({torch.cuda.get_device_name(index) for index in range(gpus)}))
    return CheckResult("ok", f"{gpus} × {names}, CUDA {torch.version.cuda}")


def _check_sharing(probe_folder: str, node_id: str) -> CheckResult:
    """Read the driver's probe file, and write a copy for the driver to read."""
    storage = _common_storage()
    content = storage.read(f"{probe_folder}/driver")
    if content is None:
        raise UserError(f"what the driver wrote is not in {storage.uri}")
    storage.write(f"{probe_folder}/{node_id}", content)
    return CheckResult("ok", f"reads and writes {storage.uri}")


def _common_storage() -> Storage:
    """Return SURG_STORAGE or, without it, the home, which the nodes must then share."""
    home = str(surg_home())
    return shared_storage() or Storage(fs.LocalFileSystem(), home, home)
