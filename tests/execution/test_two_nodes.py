"""Sweeps on two Ray nodes that share no folder, with real PostgreSQL and MinIO."""

import json
import os
import random
import socket
import sys
from collections import Counter
from contextlib import ExitStack, closing

import psycopg
import pytest

from benchmarks.faults import count_losses, run_with_kills
from surg.engine.cache import StageCache
from surg.engine.storage import shared_storage
from surg.errors import BusyError
from surg.search.study_storage import studies
from tests import services, standin
from tests.execution.clusters import TwoNodes
from tests.execution.watching import (
    mlflow_differences,
    stage_starts,
    standin_arguments,
    start,
    trials_of,
    wait_for,
)
from tests.support import TINY_OPTIONS, command, make_tiny, surg

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Start the servers, and return the nodes and the variables that point at them."""
    programs = {"PostgreSQL": "initdb", "MinIO": "minio"}
    if missing := [name for name in programs if not services.find_program(programs[name])]:
        assert not os.environ.get("CI"), "CI must install them"
        pytest.skip(f"not installed: {', '.join(missing)}; see .ci/run")
    folder = tmp_path_factory.mktemp("cluster")
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SURG_HOME", str(folder / "node-0"))
        patch.setenv("PYTHONPATH", standin.install(folder))
        patch.syspath_prepend(folder)
        shared = {
            "SURG_STUDY_URL": stack.enter_context(services.postgres()),
            "SURG_STORAGE": stack.enter_context(services.object_store(folder)),
        }
        nodes = stack.enter_context(closing(TwoNodes(folder)))
        yield nodes, shared | {"RAY_ADDRESS": nodes.address, "SURG_HOME": str(nodes.homes[0])}


@pytest.fixture
def nodes(cluster, home, monkeypatch):
    two_nodes, variables = cluster
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "MLFLOW_S3_ENDPOINT_URL"):
        monkeypatch.setenv(name, "")  # `connect` sets them; this has them restored
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    make_tiny()
    return two_nodes


@pytest.fixture
def cli_at(cli, monkeypatch):
    """Return a `cli` that runs with another SURG_HOME, as on another machine."""

    def run(home, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.setenv("SURG_HOME", str(home))
            return cli(*arguments, **options)

    return run


def test_nodes_that_share_nothing_are_refused_at_the_start(nodes):
    refused = surg("sweep", "dwf", *TINY_OPTIONS, "--name", "blind", status=2, SURG_STORAGE="")
    assert "Set SURG_STORAGE" in refused.stderr


def test_the_smoke_job_passes(nodes):
    checks = json.loads(command(sys.executable, "cluster/smoke.py", "--json").stdout)["checks"]
    assert checks["all-reduce"]["found"].startswith("gloo, 2 workers on 2 nodes")
    sharing = [check for topic, check in checks.items() if topic.endswith(") shared storage")]
    assert [check["found"].startswith("reads and writes") for check in sharing] == [True, True]
    assert services.SECRET not in json.dumps(checks)


def test_a_driver_takes_its_lock_back_after_the_connection_drops(nodes):
    lock_holders = "select pid from pg_locks where locktype = 'advisory'"
    with studies().lock("held", 0), psycopg.connect(os.environ["SURG_STUDY_URL"]) as connection:
        [first_holder] = connection.execute(lock_holders).fetchall()
        connection.execute("select pg_terminate_backend(%s)", first_holder)

        def has_new_holder():
            holders = connection.execute(lock_holders).fetchall()
            return len(holders) == 1 and holders != [first_holder]

        wait_for(has_new_holder, 20)
        with pytest.raises(BusyError), studies().lock("held", 0):
            pass


def test_a_two_worker_sweep_loses_a_node_finishes_and_promotes(
    nodes, cli_at, tmp_path, monkeypatch
):
    monkeypatch.setenv("SURG_CHECKPOINT_SECONDS", "0.2")
    reserved = socket.socket()  # holds MLflow's port until its server starts
    reserved.bind(("127.0.0.1", 0))
    port = reserved.getsockname()[1]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    arguments = ["sweep", "dwf", *TINY_OPTIONS, "--name", "two", "--workers", 2, "--trials", 6]
    arguments += ["--set", "base.max_updates=50", "--set", "base.min_updates=50"]
    storage = shared_storage()

    def checkpoints():
        files = storage.list("cache", recursive=True)
        return [file for file in files if "checkpoint" in file.base_name]

    with (tmp_path / "log").open("w+") as log, start("surg", *arguments, output=log) as driver:
        try:
            wait_for(lambda: checkpoints() or driver.poll() is not None)
            assert checkpoints(), "the base stage must still be training"
            nodes.replace_node("lost")
            assert "already running" in cli_at(tmp_path / "other", *arguments, status=2).err
            wait_for(lambda: "MLflow does not answer" in (tmp_path / "log").read_text())
            reserved.close()
            with services.tracking_server(tmp_path, port):  # absent until now
                assert driver.wait(400) == 0, (tmp_path / "log").read_text()
                assert mlflow_differences("two") == []
                promoted = surg("promote", "two", "--json", SURG_HOME=tmp_path / "laptop")
        finally:
            driver.kill()
    summary = json.loads(cli_at(tmp_path / "another", "status", "two", "--json").out)
    assert [trial["state"] for trial in summary["trials"]] == ["COMPLETE"] * 6
    assert json.loads(promoted.stdout)["trial"] == summary["best"]["number"]
    computed = Counter(name for trial in summary["trials"] for name in trial["computed"])
    assert {computed[name] for name in computed.keys() - {"fuse", "evaluate"}} == {1}
    keys = [folder.base_name for folder in storage.list("cache")]
    stages = {entry.manifest.stage: entry for entry in map(StageCache().find, keys) if entry}
    assert stages["base"].manifest.settings["workers"] == 2
    assert len(storage.list(f"cache/{stages['base'].key}")) == 2, "one manifest, one attempt"
    written = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in written if services.SECRET.encode() in path.read_bytes()] == []


def test_kills_lose_nothing(nodes, cli):
    arguments = ["sweep", "dwf", *TINY_OPTIONS, "--name", "kills"]
    targets = ["worker SIGTERM", "driver SIGKILL"]
    seen, _ = run_with_kills(
        nodes, arguments, "kills", targets, random.Random(1), max_pause_seconds=1
    )
    losses = count_losses(arguments, "kills", seen)
    assert len(seen) > 0
    assert (losses["lost"], losses["duplicates"]) == (0, 0)
    assert losses["not_complete"] == losses["mlflow_differences"] == []
    assert shared_storage().list("artifacts", recursive=True), "artifacts are in the bucket"
    freed = json.loads(cli("cache", "prune", "--shared", "--json").out)
    assert freed["removed"] > 0
    assert json.loads(cli("cache", "status", "--shared", "--json").out)["freeable_bytes"] == 0


@pytest.mark.parametrize("how", ["SIGTERM", "drained"])
def test_a_preempted_trial_continues_elsewhere_from_its_checkpoint(
    nodes, tmp_path, monkeypatch, how
):
    """Each node starts a training of ten minutes. Only one that is resumed ends sooner."""
    monkeypatch.setenv(standin.LOG_VARIABLE, str(tmp_path / "log"))
    settings = {"train.fault": "checkpoint", "train.seconds": 600}
    trials = [{"train.x": 0.1 if how == "SIGTERM" else 0.2}]
    baseline = {"train.x": 0.3 if how == "SIGTERM" else 0.4}
    arguments = standin_arguments(
        tmp_path, how, set=settings, baseline=baseline, configurations=trials
    )

    def checkpoints():
        return [line for line in stage_starts(tmp_path) if line.stage == "checkpoint"]

    with start("surg", *arguments, "--trials", 2) as driver:
        try:
            wait_for(lambda: len(checkpoints()) == 2)
            nodes.replace_node(how)
            wait_for(lambda: any(trial.state == "COMPLETE" for trial in trials_of(how)), 300)
        finally:
            driver.terminate()
    assert len(checkpoints()) == 2, "no training started over"
