"""Faults, on one real Ray head with two logical GPUs, and stages that only pretend to work."""

import signal
import socket
from collections import Counter

import psutil
import pytest
import ray
import yaml

from surg.execution.head import free_port
from surg.execution.local import start_local_head
from surg.search.record import open_sweep
from surg.tracking.store import connect
from tests import standin
from tests.execution.watching import mlflow_differences, start, trials_of, wait_for
from tests.support import make_tiny, surg, surg_json


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    folder = tmp_path_factory.mktemp("head")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SURG_HOME", str(folder / "home"))
        patch.setenv("PYTHONPATH", standin.install(folder))
        context = start_local_head(num_cpus=4, num_gpus=2, include_dashboard=False)
        yield context.address_info["gcs_address"]
        ray.shutdown()


@pytest.fixture
def sweep(head, home, tmp_path, monkeypatch):
    """Writes a space, and gives the words that run it."""
    monkeypatch.setenv("RAY_ADDRESS", head)
    monkeypatch.setenv(standin.LOG_VARIABLE, str(tmp_path / "log"))
    make_tiny()

    def words(concurrency=1, **space):
        content = {"recipe": "standin", "objective": {"metric": "val/score"}} | space
        (tmp_path / "space.yaml").write_text(yaml.safe_dump(content))
        options = ["--concurrency", concurrency] if concurrency else []
        return ["sweep", tmp_path / "space.yaml", "--data", "tiny", "--name", "s", *options]

    return words


def started(tmp_path):
    path = tmp_path / "log"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def cluster_is_idle():
    actors = ray._private.state.actors().values()
    free, total = ray.available_resources(), ray.cluster_resources()
    return all(a["State"] == "DEAD" for a in actors) and free.get("GPU") == total["GPU"]


def test_failed_trials_are_recorded_and_the_sweep_goes_on(sweep, tmp_path):
    faults = ["raise", "nan", "memory", "die"]
    listed = [{"evaluate.fault": fault} for fault in faults] + [
        {"evaluate.x": 0.7, "evaluate.fault": "storage"}
    ]
    trials = surg_json(*sweep(configurations=listed), "--trials", 2)["trials"]
    assert [trial["state"] for trial in trials] == ["COMPLETE", *["FAIL"] * 4, "COMPLETE"]
    assert trials[-1]["value"] == pytest.approx(90)
    causes = ["ValueError: planted", "not a number", "OutOfMemoryError", "died 5 times"]
    assert all(cause in trial["error"] for cause, trial in zip(causes, trials[1:], strict=False))
    runs = Counter(words[1] for words in started(tmp_path) if words[0] == "evaluate")
    assert runs == {"none": 1, "storage": 2, "raise": 1, "nan": 1, "memory": 1, "die": 5}
    first_four = [words[2] for words in started(tmp_path)[:6]]
    assert len(set(first_four)) == 1, "only a death costs the warm worker"
    assert mlflow_differences("s") == []
    logged = connect().download_artifacts(
        trials[1]["mlflow_run_id"], "traceback.txt", str(tmp_path)
    )
    for text in (open(logged).read(), trials[1]["traceback"]):  # noqa: PTH123, SIM115
        assert "standin.py" in text and "hunter2" not in text
    wait_for(cluster_is_idle, 20)


def test_a_sweep_whose_first_trials_all_fail_stops_with_the_cause(sweep):
    words = sweep(set={"evaluate.fault": "raise"}, params={"evaluate.x": {"low": 0, "high": 1}})
    assert "first 5 trials all failed: ValueError: planted" in surg(*words, status=1).stderr
    assert "Traceback" in surg("status", "s").stdout
    assert mlflow_differences("s") == []


def test_a_full_disk_and_an_mlflow_outage_lose_nothing(sweep, tmp_path):
    words = [*sweep(configurations=[{"evaluate.fault": "disk"}]), "--trials", 2]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uri = f"http://127.0.0.1:{closed.getsockname()[1]}"
        stopped = surg(*words, status=1, SURG_STANDIN_DISK_FULL=1, MLFLOW_TRACKING_URI=uri)
    assert "No space left" in stopped.stderr and "MLflow is behind" in stopped.stderr
    assert [trial.state for trial in trials_of("s")] == ["COMPLETE", "WAITING"]
    assert [trial["state"] for trial in surg_json(*words)["trials"]] == ["COMPLETE"] * 2
    assert mlflow_differences("s") == []


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_stopping_leaves_no_process_and_no_running_run(sweep, tmp_path, monkeypatch, stop):
    if stop == signal.SIGINT:  # Ctrl-C on a sweep that started its own Ray; else `ray job stop`
        monkeypatch.setenv("RAY_ADDRESS", "local")
    words = sweep(configurations=[{"evaluate.seconds": 600}])
    with start("surg", *words) as driver:
        try:
            wait_for(lambda: len(started(tmp_path)) == 3)
            assert "already running" in surg(*words, status=2).stderr
            wait_for(lambda: open_sweep("s").note("mlflow/1"))  # MLflow shows it as running
            family = psutil.Process(driver.pid).children(recursive=True)
            family.append(psutil.Process(int(started(tmp_path)[-1][2])))
            driver.send_signal(stop)
            assert driver.wait(60) == 130
        finally:
            driver.kill()
    wait_for(lambda: not [p for p in family if p.is_running() and p.status() != "zombie"], 30)
    assert [trial.state for trial in trials_of("s")] == ["COMPLETE", "WAITING"]
    assert mlflow_differences("s") == []


@pytest.mark.parametrize("seconds", [0, 3])  # before any trial has begun, and during one
def test_a_time_budget_ends_the_sweep(sweep, seconds):
    done = surg_json(*sweep(configurations=[{"evaluate.seconds": 600}]), "--timeout", seconds)
    states = [trial["state"] for trial in done["trials"]]
    assert states in ([], ["WAITING"], ["COMPLETE"], ["COMPLETE", "WAITING"])  # as far as it got
    wait_for(cluster_is_idle, 20)


def test_workers_get_their_share_of_gpus_and_compute_a_shared_stage_once(sweep, tmp_path):
    space = {"set": {"train.seconds": 2, "evaluate.seconds": 1}}
    words = sweep(None, params={"evaluate.x": {"low": 0, "high": 1}}, **space)
    with start("surg", *words, "--gpu-share", 0.5, "--trials", 500) as driver:
        try:
            wait_for(lambda: len({line[2] for line in started(tmp_path)}) == 4)
        finally:
            driver.terminate()
    assert driver.returncode == 130
    gpus = {process: gpu for _, _, process, gpu in started(tmp_path)}
    assert Counter(gpus.values()) == {"0": 2, "1": 2}
    assert [line[0] for line in started(tmp_path)].count("train") == 1
    wait_for(cluster_is_idle, 20)


def test_what_the_cluster_can_never_hold_is_refused(sweep):
    words = ["sweep", "dwf", "--data", "tiny", "--preset", "demo"]
    assert "can never hold more than 2" in surg(*words, "--workers", 4, status=2).stderr


def test_a_dead_address_is_refused_at_once():
    make_tiny()
    words = ["sweep", "dwf", "--data", "tiny", "--preset", "demo"]
    refused = surg(*words, status=2, RAY_ADDRESS=f"127.0.0.1:{free_port(0)}")
    assert "No Ray cluster answers" in refused.stderr
