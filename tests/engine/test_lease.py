"""Leases on shared storage: they outlast slow transfers, and a lost one commits nothing."""

import subprocess
import sys
import time

import pytest

from surg.engine.cache import StageCache
from surg.engine.lease import LeaseLostError
from surg.engine.maintenance import remove
from surg.engine.runner import BaseRunner, PlanState
from surg.engine.stage import BaseStage, Node
from surg.errors import BusyError
from tests import services
from tests.engine.slow_link import slow_link
from tests.execution.watching import wait_for
from tests.support import environment

LEASE_SECONDS = 2.0
# It has two I/O threads instead of eight, so that a file of three parts keeps them all busy.
HOLDER = f"""
from concurrent.futures import ThreadPoolExecutor
import pyarrow
from surg.engine import lease
from surg.engine.cache import StageCache

pyarrow.set_io_thread_count(2)
lease.LEASE_SECONDS = {LEASE_SECONDS}
cache = StageCache()
with cache.lease(KEY):
    TRANSFER
"""
TRANSFERS = {
    "upload": "path = cache.checkpoint_path(KEY); path.write_bytes(bytes(30 * 2**20)); "
    "cache.share_checkpoint(KEY)",
    "downloads": "fetch = lambda name: cache.storage.download('large', cache.root / name); "
    "list(ThreadPoolExecutor().map(fetch, 'ab'))",
}


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    if not services.find_program("minio"):
        pytest.skip("MinIO is not installed")
    with services.object_store(tmp_path_factory.mktemp("minio")) as uri:
        yield uri


@pytest.mark.slow
@pytest.mark.parametrize("transfer", TRANSFERS)
def test_a_lease_outlasts_a_slow_transfer(bucket, transfer, tmp_path, monkeypatch):
    monkeypatch.setenv("SURG_STORAGE", bucket)
    monkeypatch.setattr("surg.engine.lease.LEASE_SECONDS", LEASE_SECONDS)
    cache = StageCache()
    cache.storage.write("large", bytes(10 * 2**20))
    code = HOLDER.replace("TRANSFER", TRANSFERS[transfer]).replace("KEY", repr(transfer))
    with slow_link(bucket, bytes_per_second=5e5) as link:
        variables = environment(SURG_STORAGE=link.uri, SURG_HOME=tmp_path / "holder")
        with subprocess.Popen([sys.executable, "-c", code], env=variables) as holder:
            try:
                wait_for(lambda: link.bytes_carried > 1e5, seconds=60)
                time.sleep(1.25 * LEASE_SECONDS)
                with pytest.raises(BusyError), cache.lease(transfer):
                    pass
            finally:
                link.bytes_per_second = 1e10
        assert holder.returncode == 0


@pytest.fixture(params=["folder", pytest.param("bucket", marks=pytest.mark.slow)])
def caches(request, tmp_path, monkeypatch):
    """Return the caches of two nodes, whose leases get no renewals and expire at once."""
    if request.param == "bucket":
        uri = request.getfixturevalue("bucket").replace("/surg?", f"/{tmp_path.name}?")
    else:
        uri = str(tmp_path / "storage")
    monkeypatch.setenv("SURG_STORAGE", uri)
    monkeypatch.setattr("surg.engine.lease.LEASE_SECONDS", 0.01)
    monkeypatch.setattr("surg.engine.lease.RENEWALS_PER_LEASE", 1e-5)
    roots = [tmp_path / "first", tmp_path / "second"]
    for root in roots:
        root.mkdir()
    return [StageCache(root) for root in roots]


class Empty(BaseStage):
    version = 1

    def run(self, job):
        pass


PLAN = [Node("stage", Empty())]
KEY = PLAN[0].key({})


class StallingRunner(BaseRunner):
    """Lets its first lease expire, calls `meanwhile` with the job, and then writes its output."""

    def __init__(self, cache, output, meanwhile=lambda job: None):
        super().__init__(cache)
        self._output = output
        self._meanwhile = [meanwhile]

    def run_stage(self, node, job):
        if self._meanwhile:
            time.sleep(0.05)
            self._meanwhile.pop()(job)
        (job.folder / "output").write_text(self._output)


def output_of(runner):
    return runner.run(PLAN).entries["stage"].path("output").read_text()


def test_a_holder_that_lost_its_lease_uses_the_result_of_the_node_that_took_it(caches):
    first, second = caches
    taker = StallingRunner(second, "second")
    assert output_of(StallingRunner(first, "first", lambda job: taker.run(PLAN))) == "second"
    stored = first.storage.list(f"cache/{KEY}", recursive=True)
    assert sorted(file.base_name for file in stored if file.is_file) == ["manifest.json", "output"]


def test_a_holder_that_lost_its_lease_uploads_no_checkpoint(caches):
    first, second = caches
    with first.lease(KEY):
        time.sleep(0.05)
        assert remove(second, KEY, shared=True)
        first.checkpoint_path(KEY).write_text("old")
        with pytest.raises(LeaseLostError):
            first.share_checkpoint(KEY)
    assert first.storage.list("cache", recursive=True) == []


def test_an_expired_lease_that_nobody_took_still_commits(caches):
    runner = StallingRunner(caches[0], "first")
    runner.advance(PLAN, PlanState())
    assert caches[1].find(KEY).path("output").read_text() == "first"
