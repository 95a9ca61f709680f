"""The checks of `surg doctor`. They contact only the servers that the user's settings name."""

import os
import platform
import shutil
from collections.abc import Sequence
from importlib import import_module, metadata
from tempfile import TemporaryFile

import psutil
from packaging.requirements import Requirement

from surg import __version__
from surg.cores import usable_cores
from surg.doctor.checks import Check, CheckResult, run_checks
from surg.extras import EXTRAS, has_extra
from surg.home import state_folder, surg_home

MAIN_PACKAGES = ("torch", "ray", "optuna", "mlflow")
MIN_FREE_DISK_GB = 5
MIN_MEMORY_GB = 6
FIX_REINSTALL = "Install surg again, in a new virtual environment."


def unmet_requirements(requirements: list[str], extras: Sequence[str] = ()) -> list[str]:
    """List the missing and outdated packages of a plain install with these extras."""
    environments = [{"extra": extra} for extra in ("", *extras)]
    problems = []
    for requirement in map(Requirement, requirements):
        marker = requirement.marker
        if marker and not any(marker.evaluate(environment) for environment in environments):
            continue
        try:
            version = metadata.version(requirement.name)
        except metadata.PackageNotFoundError:
            problems.append(f"{requirement.name} is missing")
            continue
        if not requirement.specifier.contains(version, prereleases=True):
            problems.append(f"{requirement.name} is {version}, not {requirement.specifier}")
    return problems


def _check_versions() -> CheckResult:
    extras = [extra for extra in EXTRAS if has_extra(extra)]
    if problems := unmet_requirements(metadata.requires("surg") or [], extras):
        return CheckResult("problem", "; ".join(problems), FIX_REINSTALL)
    packages = ", ".join(f"{name} {metadata.version(name)}" for name in MAIN_PACKAGES)
    return CheckResult("ok", f"surg {__version__}, Python {platform.python_version()}, {packages}")


def _check_extras() -> CheckResult:
    states = [
        f"{extra} is installed" if has_extra(extra) else f"{extra} is not installed"
        for extra in EXTRAS
    ]
    return CheckResult("ok", ", ".join(states))


def _check_devices() -> CheckResult:
    import torch

    from surg.training.device import best_precision, default_device

    device = default_device()
    memory_gb = psutil.virtual_memory().total / 1e9
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    (torch.ones(1, device=device) + 1).item()  # fails if this torch has no kernels for the GPU
    found = (
        f"{usable_cores()} cores, {memory_gb:.0f} GB of memory, {', '.join(gpus) or 'no GPU'}; "
        f"training in {best_precision(device)}"
    )
    if not gpus and shutil.which("nvidia-smi"):
        fix = "An NVIDIA driver is here, but torch sees no GPU. Install a CUDA build that fits it."
        return CheckResult("warning", found, fix)
    if memory_gb < MIN_MEMORY_GB:
        fix = "Sweep with --concurrency 1, or at a smaller data.size."
        return CheckResult("warning", found, fix)
    return CheckResult("ok", found)


def _check_video() -> CheckResult:
    import_module("cv2")
    av = import_module("av")
    av.Codec("libx264", "w")  # raises if the encoder is missing
    return CheckResult("ok", f"PyAV {av.__version__}, with H.264")


def _check_home() -> CheckResult:
    TemporaryFile(dir=state_folder("cache")).close()  # raises unless the home is writable
    free_gb = shutil.disk_usage(surg_home()).free / 1e9
    found = f"{surg_home()}, with {free_gb:.0f} GB free"
    if free_gb < MIN_FREE_DISK_GB:
        return CheckResult("warning", found, "Run `surg cache prune`, or move SURG_HOME.")
    return CheckResult("ok", found)


def _check_shared_storage() -> CheckResult:
    from surg.engine.storage import shared_storage

    storage = shared_storage()
    if storage is None:
        return CheckResult("ok", "none; only a cluster of several machines needs SURG_STORAGE")
    storage.check()
    return CheckResult("ok", storage.uri)


def _check_studies() -> CheckResult:
    from surg.data.checks.findings import counted
    from surg.search.study_storage import VARIABLE, studies

    sweeps = counted(len(studies().names()), "sweep")
    return CheckResult("ok", f"{sweeps} in {os.environ.get(VARIABLE) or 'SURG_HOME'}")


def _check_tracking() -> CheckResult:
    from surg.data.checks.findings import counted
    from surg.tracking.store import connect, tracking_uri

    models = connect().search_registered_models(max_results=1000)
    return CheckResult("ok", f"{tracking_uri()}, with {counted(len(models), 'model')}")


def _check_ray() -> CheckResult:
    from surg.execution.cluster import check_reachable
    from surg.execution.head import running_head

    address = os.environ.get("RAY_ADDRESS")
    if address == "auto":
        found = "RAY_ADDRESS=auto: Ray looks for a head on this machine"
        fix = "To have it checked, set RAY_ADDRESS to the head's HOST:PORT."
        return CheckResult("warning", found, fix)
    if address and address != "local":
        check_reachable(address)
        return CheckResult("ok", f"RAY_ADDRESS={address} accepts connections")
    if not address and (head := running_head()):
        check_reachable(head.address)
        return CheckResult("ok", f"the head of `surg cluster up` takes jobs at {head.jobs_url}")
    return CheckResult("ok", "none is running; each sweep starts its own")


INSTALLATION_CHECKS = {
    "versions": Check(_check_versions, FIX_REINSTALL),
    "extras": Check(_check_extras, FIX_REINSTALL),
    "devices": Check(
        _check_devices, "Install the build of torch that fits this machine and its driver."
    ),
    "video": Check(_check_video, "Install the wheels of av and opencv-python-headless again."),
    "storage": Check(_check_home, "Point SURG_HOME at a writable folder."),
    "shared storage": Check(
        _check_shared_storage, "Correct SURG_STORAGE and its credentials, or unset it."
    ),
    "studies": Check(_check_studies, "Start the database in SURG_STUDY_URL, or unset that."),
    "tracking": Check(_check_tracking, "Start the server in MLFLOW_TRACKING_URI, or unset that."),
    "cluster": Check(_check_ray, "Unset RAY_ADDRESS, or run `surg cluster down` and `up`."),
}


def check_installation() -> dict[str, CheckResult]:
    return run_checks(INSTALLATION_CHECKS)
