"""Checks that surg keeps to its CPU affinity, its container's CPU limit and OMP_NUM_THREADS."""

import os
import subprocess
import sys
from pathlib import Path

import cv2
import joblib
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from surg.cores import usable_cores
from surg.data.store.catalog import open_dataset
from surg.pipeline.workspace import Workspace
from tests.support import command

CORES = joblib.cpu_count()
# It moves the shell into the cgroup, and mounts that where a container would see its own.
ENTER_CGROUP = 'echo $$ > "$0/cgroup.procs" && mount --bind "$0" "$(dirname "$0")" && exec "$@"'

pytestmark = pytest.mark.skipif(CORES < 2, reason="no limit can be lower than one core")


@pytest.fixture
def two_threads():
    """Give the libraries two threads, although the tests' OMP_NUM_THREADS allows one."""
    torch_threads, opencv_threads = torch.get_num_threads(), cv2.getNumThreads()
    torch.set_num_threads(2)
    cv2.setNumThreads(2)
    with threadpool_limits(2, user_api="blas"):
        yield
    torch.set_num_threads(torch_threads)
    cv2.setNumThreads(opencv_threads)


@pytest.fixture
def one_core_container():
    """Return the words that run a command under a real CPU quota of one core."""
    root = Path("/sys/fs/cgroup")
    is_version_1 = (root / "cpu").is_dir()
    cgroup = (root / "cpu" if is_version_1 else root) / f"surg-test-{os.getpid()}"
    quota = cgroup / ("cpu.cfs_quota_us" if is_version_1 else "cpu.max")
    try:
        cgroup.mkdir()
    except OSError:
        pytest.skip("only root can create a cgroup")
    try:
        if not quota.exists() or subprocess.run(["unshare", "--mount", "true"]).returncode:
            pytest.skip("this machine allows no CPU quota, or no mount namespace")
        quota.write_text("100000")  # microseconds in each period of 100 ms
        yield ["unshare", "--mount", "sh", "-c", ENTER_CGROUP, cgroup]
    finally:
        cgroup.rmdir()


@pytest.mark.parametrize(
    ("value", "expected"),
    [("1", 1), (" 1,4", 1), ("100000", CORES), ("", CORES), ("0", CORES), ("all", CORES)],
)
def test_omp_num_threads_is_an_upper_limit(monkeypatch, value, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert usable_cores() == expected


@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_setaffinity")
def test_cpu_affinity_is_an_upper_limit(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)


def test_a_containers_cpu_limit_is_an_upper_limit(one_core_container):
    program = [sys.executable, "-c", "from surg.cores import usable_cores; print(usable_cores())"]
    assert command(*one_core_container, *program, OMP_NUM_THREADS=2).stdout == "1\n"


def test_stages_use_no_more_threads_than_allowed(two_threads):
    Workspace()
    assert torch.get_num_threads() == 1
    assert {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"} == {1}


def test_a_lower_thread_count_stays(two_threads, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    torch.set_num_threads(1)  # as a worker does, which shares its node
    Workspace()
    assert torch.get_num_threads() == 1


def test_prediction_uses_no_more_threads_than_allowed(
    promoted_home, model, cli, two_threads, tmp_path
):
    open_dataset("tiny").image(0).save(tmp_path / "frame.png")
    cli("predict", model, tmp_path / "frame.png", "--out", tmp_path / "out")
    assert (torch.get_num_threads(), cv2.getNumThreads()) == (1, 1)
