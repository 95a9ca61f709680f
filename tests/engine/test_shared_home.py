"""A home that two machines share. Each machine is a FUSE mount, whose file locks are its own."""

import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import pytest

from surg.engine.sharing_probe import sharing_probe
from surg.errors import UserError
from surg.home import state_folder
from tests.execution.watching import wait_for
from tests.support import environment, surg

pytestmark = pytest.mark.slow

USE_HOME = "from surg.home import state_folder; state_folder('cache'); print(flush=True); input()"
WORKING_LOCKS = ["--enable-lock-forwarding", "--multithreaded"]


@contextmanager
def mounted(folder, mount, options):
    mount.mkdir()
    with subprocess.Popen(["bindfs", "-f", "--no-allow-other", *options, folder, mount]) as bindfs:
        try:
            wait_for(lambda: mount.is_mount() or bindfs.poll() is not None)
            if not mount.is_mount():
                pytest.skip("FUSE does not work here")
            yield mount
        finally:
            bindfs.terminate()  # which unmounts


@pytest.fixture
def mount_twice(tmp_path):
    """Return a function that gives the paths of one home on two machines."""
    if not shutil.which("bindfs"):
        pytest.skip("bindfs is not installed")
    folder = tmp_path / "exported"
    folder.mkdir()
    with ExitStack() as mounts:
        yield lambda options=(): [
            mounts.enter_context(mounted(folder, tmp_path / name, options)) for name in "ab"
        ]


@contextmanager
def command_using(home):
    words = [sys.executable, "-c", USE_HOME]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(words, env=environment(SURG_HOME=home), **pipes) as process:
        assert process.stdout.readline(), "the command was refused"
        yield process
        process.communicate(b"\n")


@pytest.mark.parametrize("has_storage", [False, True])
def test_a_worker_that_misses_the_drivers_locks_is_refused(
    mount_twice, has_storage, tmp_path, monkeypatch
):
    here, there = mount_twice()
    if has_storage:
        monkeypatch.setenv("SURG_STORAGE", str(tmp_path / "storage"))
    monkeypatch.setenv("SURG_HOME", str(here))
    with sharing_probe() as probe:
        probe.check()
        monkeypatch.setenv("SURG_HOME", str(there))
        with pytest.raises(UserError, match=f"{socket.gethostname()} shares .* Set SURG_STORAGE"):
            probe.check()


def test_workers_that_share_a_home_only_with_each_other_are_refused(
    mount_twice, tmp_path, monkeypatch
):
    here, there = mount_twice()
    monkeypatch.setenv("SURG_STORAGE", str(tmp_path / "storage"))
    with sharing_probe() as probe, command_using(here):
        monkeypatch.setenv("SURG_HOME", str(there))
        with pytest.raises(UserError, match="is in use on"):
            probe.check()


def test_machines_share_a_home_whose_locks_work(mount_twice, monkeypatch):
    here, there = mount_twice(WORKING_LOCKS)
    monkeypatch.setenv("SURG_HOME", str(here))
    with sharing_probe() as probe, command_using(there):
        monkeypatch.setenv("SURG_HOME", str(there))
        probe.check()
        state_folder("cache")
        assert len(list(here.glob("claims/*"))) == 2, "the driver's and the command's"


def test_one_machine_at_a_time_uses_a_home_whose_locks_are_local(mount_twice):
    here, there = mount_twice()
    with command_using(here), command_using(here):
        refusal = surg("cache", "prune", SURG_HOME=there, status=2).stderr
    assert "is in use on" in " ".join(refusal.split())
    assert not list(here.glob("claims/*"))
    with command_using(there):
        pass


def test_the_claim_of_a_killed_command_expires(mount_twice, monkeypatch):
    here, there = mount_twice()
    with command_using(here) as command:
        command.kill()
    monkeypatch.setattr("surg.home.claims.EXPIRY_SECONDS", 1.5)
    monkeypatch.setenv("SURG_HOME", str(there))
    state_folder("cache")
    assert not list(there.glob(f"claims/*.{command.pid}.*"))


def test_a_killed_command_does_not_delay_its_own_machine(mount_twice, monkeypatch):
    here, _ = mount_twice()
    with command_using(here) as command:
        command.kill()
    monkeypatch.setenv("SURG_HOME", str(here))
    started = time.monotonic()
    state_folder("cache")
    assert time.monotonic() - started < 5
