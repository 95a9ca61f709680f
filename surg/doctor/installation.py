"""Checking an installation. It contacts only what the user's own settings name."""

import os
import platform
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module, metadata
from tempfile import TemporaryFile
from typing import Literal

import psutil
from packaging.requirements import Requirement

from surg import __version__
from surg.errors import UserError
from surg.extras import EXTRAS, has_extra
from surg.home import state_folder, surg_home
from surg.redact import without_credentials

SHOWN_PACKAGES = ("torch", "ray", "optuna", "mlflow")
LEAST_FREE_GB = 5
LEAST_MEMORY_GB = 6
REINSTALL = "Install surg again, in a new virtual environment."


@dataclass(frozen=True)
class CheckResult:
    state: Literal["ok", "warning", "problem"]
    found: str
    mend: str = ""


def unmet(requirements: list[str], extras: Sequence[str] = ()) -> list[str]:
    """List the missing and outdated packages of a plain install with these extras."""
    environments = [{"extra": extra} for extra in ("", *extras)]
    problems = []
    for needed in map(Requirement, requirements):
        if needed.marker is None or any(map(needed.marker.evaluate, environments)):
            try:
                version = metadata.version(needed.name)
            except metadata.PackageNotFoundError:
                problems.append(f"{needed.name} is missing")
                continue
            if not needed.specifier.contains(version, prereleases=True):
                problems.append(f"{needed.name} is {version}, not {needed.specifier}")
    return problems


def _versions() -> CheckResult:
    extras = [extra for extra in EXTRAS if has_extra(extra)]
    if problems := unmet(metadata.requires("surg") or [], extras):
        return CheckResult("problem", "; ".join(problems), REINSTALL)
    packages = ", ".join(f"{name} {metadata.version(name)}" for name in SHOWN_PACKAGES)
    return CheckResult("ok", f"surg {__version__}, Python {platform.python_version()}, {packages}")


def _extras() -> CheckResult:
    states = [f"{extra} is {'' if has_extra(extra) else 'not '}installed" for extra in EXTRAS]
    return CheckResult("ok", ", ".join(states))


def _devices() -> CheckResult:
    import torch

    from surg.data.decoding import core_count
    from surg.training.device import best_precision, default_device

    device, memory = default_device(), psutil.virtual_memory().total / 1e9
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    (torch.ones(1, device=device) + 1).item()  # fails if this torch has no kernels for the GPU
    found = (
        f"{core_count()} cores, {memory:.0f} GB of memory, {', '.join(gpus) or 'no GPU'}; "
        f"training in {best_precision(device)}"
    )
    if not gpus and shutil.which("nvidia-smi"):
        mend = "An NVIDIA driver is here, but torch sees no GPU. Install a CUDA build that fits it."
        return CheckResult("warning", found, mend)
    if memory < LEAST_MEMORY_GB:
        return CheckResult(
            "warning", found, "Sweep with --concurrency 1, or at a smaller data.size."
        )
    return CheckResult("ok", found)


def _video() -> CheckResult:
    import_module("cv2")
    av = import_module("av")
    av.Codec("libx264", "w")
    return CheckResult("ok", f"PyAV {av.__version__}, with H.264")


def _home() -> CheckResult:
    TemporaryFile(dir=state_folder("cache")).close()
    free = shutil.disk_usage(surg_home()).free / 1e9
    found = f"{surg_home()}, with {free:.0f} GB free"
    if free < LEAST_FREE_GB:
        return CheckResult("warning", found, "Run `surg cache prune`, or move SURG_HOME.")
    return CheckResult("ok", found)


def _shared_storage() -> CheckResult:
    from surg.engine.storage import shared_storage

    if (storage := shared_storage()) is None:
        return CheckResult("ok", "none; only a cluster of several machines needs SURG_STORAGE")
    storage.check()
    return CheckResult("ok", storage.uri)


def _studies() -> CheckResult:
    from surg.data.findings import counted
    from surg.search.studies import VARIABLE, studies

    sweeps = counted(len(studies().names()), "sweep")
    return CheckResult("ok", f"{sweeps} in {os.environ.get(VARIABLE) or 'SURG_HOME'}")


def _tracking() -> CheckResult:
    from surg.data.findings import counted
    from surg.tracking.store import connect, tracking_uri

    models = connect().search_registered_models(max_results=1000)
    return CheckResult("ok", f"{tracking_uri()}, with {counted(len(models), 'model')}")


def _cluster() -> CheckResult:
    from surg.execution.cluster import check_reachable
    from surg.execution.head import running_head

    if (address := os.environ.get("RAY_ADDRESS")) == "auto":
        mend = "To have it checked, set RAY_ADDRESS to the head's HOST:PORT."
        return CheckResult(
            "warning", "RAY_ADDRESS=auto: Ray looks for a head on this machine", mend
        )
    if address and address != "local":
        check_reachable(address)
        return CheckResult("ok", f"RAY_ADDRESS={address} accepts connections")
    if not address and (head := running_head()):
        check_reachable(head.address)
        return CheckResult("ok", f"the head of `surg cluster up` takes jobs at {head.jobs_url}")
    return CheckResult("ok", "none is running; each sweep starts its own")


# Topic → its check, and the mend for a failure that brings none of its own.
Checks = dict[str, tuple[Callable[[], CheckResult], str]]
CHECKS: Checks = {
    "versions": (_versions, REINSTALL),
    "extras": (_extras, REINSTALL),
    "devices": (_devices, "Install the build of torch that fits this machine and its driver."),
    "video": (_video, "Install the wheels of av and opencv-python-headless again."),
    "storage": (_home, "Point SURG_HOME at a writable folder."),
    "shared storage": (_shared_storage, "Correct SURG_STORAGE and its credentials, or unset it."),
    "studies": (_studies, "Start the database in SURG_STUDY_URL, or unset that."),
    "tracking": (_tracking, "Start the server in MLFLOW_TRACKING_URI, or unset that."),
    "cluster": (_cluster, "Unset RAY_ADDRESS, or run `surg cluster down` and `up`."),
}


def examine(checks: Checks = CHECKS) -> dict[str, CheckResult]:
    findings = {}
    for topic, (check, mend) in checks.items():
        try:
            finding = check()
        except UserError as error:
            finding = CheckResult("problem", str(error), mend)
        except Exception as error:  # a broken installation can raise anything
            cause = str(error).strip().partition("\n")[0]
            finding = CheckResult("problem", f"{type(error).__name__}: {cause}", mend)
        findings[topic] = CheckResult(
            finding.state, without_credentials(finding.found), finding.mend
        )
    return findings
