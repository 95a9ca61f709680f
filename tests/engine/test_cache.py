"""Leases, which make sure that a stage is computed once."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from surg.engine.cache import StageCache
from surg.engine.runner import BaseRunner
from surg.engine.stage import Node
from surg.errors import BusyError
from tests.standin import LOG_VARIABLE, Train, Work


@pytest.mark.parametrize("shared", [False, True])
def test_racing_runners_compute_a_stage_once(tmp_path, monkeypatch, shared):
    log = tmp_path / "log"
    monkeypatch.setenv(LOG_VARIABLE, str(log))
    roots = [tmp_path / f"node{number * shared}" for number in range(4)]
    if shared:
        monkeypatch.setenv("SURG_STORAGE", str(tmp_path / "storage"))

    def run(root):
        root.mkdir(exist_ok=True)
        state = BaseRunner(StageCache(root)).run([Node("train", Train(work=Work(seconds=0.2)))])
        return state.entries["train"].path("weights").read_text()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, roots)) == ["0.5"] * 4
    assert len(log.read_text().splitlines()) == 1


def test_a_lease_ends_with_its_holder(tmp_path, monkeypatch):
    monkeypatch.setenv("SURG_STORAGE", str(tmp_path / "storage"))
    monkeypatch.setattr("surg.engine.lease.LEASE_SECONDS", 1.0)
    holding = (
        "from surg.engine.cache import StageCache\n"
        "with StageCache().lease('key'): print(flush=True); input()"
    )
    cache, pipe = StageCache(), subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", holding], stdin=pipe, stdout=pipe) as holder:
        holder.stdout.readline()
        with pytest.raises(BusyError), cache.lease("key"):
            pass
        holder.kill()
    with cache.lease("key", across_nodes=False):
        pass
    for _ in range(100_000):  # across nodes, only once it has expired
        try:
            with cache.lease("key"):
                return
        except BusyError:
            continue
    pytest.fail("The lease never expired.")
