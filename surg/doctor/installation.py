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
class Finding:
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


def _versions() -> Finding:
    extras = [extra for extra in EXTRAS if has_extra(extra)]
    if problems := unmet(metadata.requires("surg") or [], extras):
        return Finding("problem", "; ".join(problems), REINSTALL)
    packages = ", ".join(f"{name} {metadata.version(name)}" for name in SHOWN_PACKAGES)
    return Finding("ok", f"surg {__version__}, Python {platform.python_version()}, {packages}")


def _extras() -> Finding:
    states = [f"{extra} is {'' if has_extra(extra) else 'not '}installed" for extra in EXTRAS]
    return Finding("ok", ", ".join(states))


def _devices() -> Finding:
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
        return Finding("warning", found, mend)
    if memory < LEAST_MEMORY_GB:
        return Finding("warning", found, "Sweep with --concurrency 1, or at a smaller data.size.")
    return Finding("ok", found)


def _video() -> Finding:
    import_module("cv2")
    av = import_module("av")
    av.Codec("libx264", "w")
    return Finding("ok", f"PyAV {av.__version__}, with H.264")


def _home() -> Finding:
    TemporaryFile(dir=state_folder("cache")).close()
    free = shutil.disk_usage(surg_home()).free / 1e9
    found = f"{surg_home()}, with {free:.0f} GB free"
    if free < LEAST_FREE_GB:
        return Finding("warning", found, "Run `surg cache prune`, or move SURG_HOME.")
    return Finding("ok", found)


def _shared_storage() -> Finding:
    from surg.storage import shared_storage

    if (storage := shared_storage()) is None:
        return Finding("ok", "none; only a cluster of several machines needs SURG_STORAGE")
    storage.check()
    return Finding("ok", storage.uri)


def _studies() -> Finding:
    from surg.data.findings import count
    from surg.search.studies import VARIABLE, studies

    sweeps = count(len(studies().names()), "sweep")
    return Finding("ok", f"{sweeps} in {os.environ.get(VARIABLE) or 'SURG_HOME'}")


def _tracking() -> Finding:
    from surg.data.findings import count
    from surg.tracking.store import connect, tracking_uri

    models = connect().search_registered_models(max_results=1000)
    return Finding("ok", f"{tracking_uri()}, with {count(len(models), 'model')}")


def _cluster() -> Finding:
    from surg.search.execution.cluster import check_reachable
    from surg.search.execution.head import running_head

    if (address := os.environ.get("RAY_ADDRESS")) == "auto":
        mend = "To have it checked, set RAY_ADDRESS to the head's HOST:PORT."
        return Finding("warning", "RAY_ADDRESS=auto: Ray looks for a head on this machine", mend)
    if address and address != "local":
        check_reachable(address)
        return Finding("ok", f"RAY_ADDRESS={address} accepts connections")
    if not address and (head := running_head()):
        check_reachable(head.address)
        return Finding("ok", f"the head of `surg cluster up` takes jobs at {head.jobs_url}")
    return Finding("ok", "none is running; each sweep starts its own")


# Topic → its check, and the mend for a failure that brings none of its own.
Checks = dict[str, tuple[Callable[[], Finding], str]]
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


def examine(checks: Checks = CHECKS) -> dict[str, Finding]:
    findings = {}
    for topic, (check, mend) in checks.items():
        try:
            finding = check()
        except UserError as error:
            finding = Finding("problem", str(error), mend)
        except Exception as error:  # a broken installation can raise anything
            cause = str(error).strip().partition("\n")[0]
            finding = Finding("problem", f"{type(error).__name__}: {cause}", mend)
        findings[topic] = Finding(finding.state, without_credentials(finding.found), finding.mend)
    return findings
