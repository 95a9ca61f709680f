"""Sweeps that meet faults, on a real Ray head with two logical GPUs. Their stages do no real work.

Where it can, a command runs in this process (`cli`), which saves its imports.
"""

import signal
import socket
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

import psutil
import pytest
import ray
import torch

from surg.errors import UserError
from surg.execution.all_reduce import choose_worker_group
from surg.execution.local import NO_DASHBOARD, LocalHead
from surg.execution.resources import WorkerResources
from surg.search.driver import Driver
from surg.search.record import open_sweep
from surg.tracking.store import connect
from tests import standin
from tests.execution.clusters import LOGICAL_GPUS, connected_head
from tests.execution.watching import (
    mlflow_differences,
    stage_starts,
    standin_arguments,
    start,
    trials_of,
    wait_for,
)
from tests.support import make_tiny, surg, surg_json

pytestmark = pytest.mark.slow

RAYS_OWN_PROCESSES = {
    f"ray::{name}"
    for name in ("IDLE", "DashboardAgent", "RuntimeEnvAgent", "_AutoscalingCoordinatorActor")
}


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    options = (NO_DASHBOARD, "--num-cpus=4", "--num-gpus=2")
    start_head = partial(LocalHead, *options, variables=LOGICAL_GPUS)
    with connected_head(tmp_path_factory.mktemp("head"), start_head) as head:
        yield head


@pytest.fixture
def sweep_arguments(head, home, tmp_path, monkeypatch):
    """Return a function that writes a space, and returns the arguments that sweep it as `s`."""
    monkeypatch.setenv("RAY_ADDRESS", head.address)
    monkeypatch.setenv(standin.LOG_VARIABLE, str(tmp_path / "log"))
    make_tiny()

    def write_space(concurrency=1, **space):
        options = ["--concurrency", concurrency]
        return [*standin_arguments(tmp_path, **space), *options]

    return write_space


def cluster_is_idle(head):
    """Return whether no sweep has left an actor, or holds a GPU."""
    actors = set()
    for process in psutil.Process(head.pid).children(recursive=True):
        with suppress(psutil.Error):
            actors.update(word for word in process.cmdline()[:1] if word.startswith("ray::"))
    all_gpus_are_free = ray.available_resources().get("GPU") == ray.cluster_resources()["GPU"]
    return actors <= RAYS_OWN_PROCESSES and all_gpus_are_free


def is_alive(process):
    try:
        return process.is_running() and process.status() != "zombie"
    except psutil.NoSuchProcess:
        return False


def test_failed_trials_are_recorded_and_the_sweep_continues(
    sweep_arguments, head, cli, tmp_path, monkeypatch
):
    monkeypatch.setattr("surg.execution.tuning.MAX_ATTEMPTS", 2)  # each takes a new worker
    causes = {
        "raise": "ValueError: planted",
        "nan": "not a number",
        "memory": "OutOfMemoryError",
        "die": "died 2 times",
    }
    configurations = [{"evaluate.fault": fault} for fault in causes]
    configurations.append({"evaluate.x": 0.7, "evaluate.fault": "storage"})
    arguments = sweep_arguments(configurations=configurations)
    cli(*arguments, "--trials", 2)
    trials = surg_json("status", "s")["trials"]

    assert [trial["state"] for trial in trials] == ["COMPLETE", *["FAIL"] * 4, "COMPLETE"]
    assert trials[-1]["value"] == pytest.approx(90)
    for cause, trial in zip(causes.values(), trials[1:5], strict=True):
        assert cause in trial["error"]
    starts = stage_starts(tmp_path)
    attempts = Counter(line.setting for line in starts if line.stage == "evaluate")
    assert attempts == {"none": 1, "storage": 2, "raise": 1, "nan": 1, "memory": 1, "die": 2}
    assert len({line.pid for line in starts[:6]}) == 1, "only a death costs the warm worker"

    assert mlflow_differences("s") == []
    run_id = trials[1]["mlflow_run_id"]
    logged = connect().download_artifacts(run_id, "traceback.txt", str(tmp_path))
    for text in (Path(logged).read_text(), trials[1]["traceback"]):
        assert "standin.py" in text and "hunter2" not in text
    wait_for(lambda: cluster_is_idle(head), 20)


def test_a_sweep_whose_first_trials_all_fail_stops_with_the_cause(sweep_arguments, cli):
    params = {"evaluate.x": {"low": 0, "high": 1}}
    arguments = sweep_arguments(set={"evaluate.fault": "raise"}, params=params)
    assert "first 5 trials all failed: ValueError: planted" in surg(*arguments, status=1).stderr
    assert "Traceback" in cli("status", "s").out
    assert mlflow_differences("s") == []


def test_a_full_disk_and_an_mlflow_outage_lose_nothing(sweep_arguments):
    arguments = [*sweep_arguments(configurations=[{"evaluate.fault": "disk"}]), "--trials", 2]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uri = f"http://127.0.0.1:{closed.getsockname()[1]}"
        stopped = surg(*arguments, status=1, SURG_STANDIN_DISK_FULL=1, MLFLOW_TRACKING_URI=uri)
    assert "No space left" in stopped.stderr and "MLflow is behind" in stopped.stderr
    assert [trial.state for trial in trials_of("s")] == ["COMPLETE", "WAITING"]
    assert [trial["state"] for trial in surg_json(*arguments)["trials"]] == ["COMPLETE"] * 2
    assert mlflow_differences("s") == []


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_stopping_leaves_no_process_and_no_running_run(
    sweep_arguments, cli, tmp_path, monkeypatch, signal_number
):
    """SIGINT is Ctrl-C on a sweep that started its own Ray, and SIGTERM is `ray job stop`."""
    if signal_number == signal.SIGINT:
        monkeypatch.setenv("RAY_ADDRESS", "local")
    arguments = sweep_arguments(configurations=[{"evaluate.seconds": 600}])
    with start("surg", *arguments) as driver:
        try:
            wait_for(lambda: len(stage_starts(tmp_path)) == 3)
            assert "already running" in cli(*arguments, status=2).err
            wait_for(lambda: open_sweep("s").note("mlflow/1"))  # MLflow shows it as running
            worker = psutil.Process(int(stage_starts(tmp_path)[-1].pid))
            processes = [worker, *psutil.Process(driver.pid).children(recursive=True)]
            driver.send_signal(signal_number)
            assert driver.wait(60) == 130
        finally:
            driver.kill()
    wait_for(lambda: not any(map(is_alive, processes)), 30)
    assert [trial.state for trial in trials_of("s")] == ["COMPLETE", "WAITING"]
    assert mlflow_differences("s") == []


@pytest.mark.parametrize("seconds", [0, 2])  # before and during the worker's start
def test_a_time_budget_ends_the_sweep_and_its_actors(sweep_arguments, head, cli, seconds):
    """The driver stays connected afterwards, as in a notebook, so Ray cleans up nothing for it."""
    cli(*sweep_arguments(configurations=[{"evaluate.seconds": 600}]), "--timeout", seconds)
    states = [trial.state for trial in trials_of("s")]
    assert states in ([], ["WAITING"], ["COMPLETE"], ["COMPLETE", "WAITING"])  # as far as it got
    wait_for(lambda: cluster_is_idle(head), 20)


def test_workers_get_their_share_of_gpus_and_compute_a_shared_stage_once(
    sweep_arguments, head, tmp_path
):
    arguments = sweep_arguments(
        concurrency=3,
        params={"evaluate.x": {"low": 0, "high": 1}},
        set={"train.seconds": 2, "evaluate.seconds": 1},
    )
    with start("surg", *arguments, "--gpu-share", 0.4, "--trials", 500) as driver:
        try:
            wait_for(lambda: len({line.pid for line in stage_starts(tmp_path)}) == 3)
        finally:
            driver.terminate()
    assert driver.returncode == 130
    starts = stage_starts(tmp_path)
    gpus_by_worker = {line.pid: line.gpus for line in starts}
    assert sorted(Counter(gpus_by_worker.values()).values()) == [1, 2]
    assert [line.stage for line in starts].count("train") == 1
    wait_for(lambda: cluster_is_idle(head), 20)


def test_what_the_cluster_can_never_hold_is_refused(sweep_arguments, cli):
    arguments = ["sweep", "dwf", "--data", "tiny", "--preset", "demo", "--workers", 4]
    assert "can never hold more than 2" in cli(*arguments, status=2).err


def test_tunes_scheduler_stops_weak_trainings_and_the_worker_stays_warm(
    sweep_arguments, cli, tmp_path
):
    pruning = {"checks": [0.5], "after_trials": 1, "least_seconds": 0}
    params = {"train.x": {"low": 0, "high": 1}}
    cli(*sweep_arguments(params=params, sampler="random", pruning=pruning), "--trials", 10)
    trials = trials_of("s")
    scores = [trial.outcome.checks["train"][0][1] for trial in trials]
    for trial in trials[1:]:
        is_behind = scores[trial.number] < median(scores[: trial.number])
        assert trial.state == ("PRUNED" if is_behind else "COMPLETE")
        assert ("train" in trial.outcome.stages) != is_behind
    assert "PRUNED" in {trial.state for trial in trials}
    assert len({line.pid for line in stage_starts(tmp_path)}) == 1


def test_a_trial_actor_that_dies_between_trials_costs_no_trial(
    sweep_arguments, head, cli, monkeypatch
):
    next_task = Driver.next_task
    killed = []

    def kill_idle_actor(driver):
        task = next_task(driver)
        if task and task.number == 1 and not killed:
            processes = psutil.Process(head.pid).children(recursive=True)
            killed.extend(each for each in processes if "WorkerTrial" in "".join(each.cmdline()))
            killed[0].kill()
        return task

    monkeypatch.setattr(Driver, "next_task", kill_idle_actor)
    cli(*sweep_arguments(params={"evaluate.x": {"low": 0, "high": 1}}), "--trials", 3)
    assert len(killed) == 1
    assert [trial.state for trial in trials_of("s")] == ["COMPLETE"] * 3


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA works here")
def test_a_gpu_worker_without_cuda_stops_the_sweep_and_names_its_node(
    sweep_arguments, cli, tmp_path, monkeypatch
):
    monkeypatch.setenv("SURG_TEST_REAL_GPUS", "1")
    refusal = cli(*sweep_arguments(configurations=[{"evaluate.x": 0.7}]), status=2).err
    assert f"CUDA does not work on the node {socket.gethostname()}" in refusal
    assert stage_starts(tmp_path) == []
    assert {trial.state for trial in trials_of("s")} <= {"WAITING"}


def test_the_smoke_jobs_worker_group_fills_the_cluster_or_is_refused(head):
    assert choose_worker_group(None, 5) == (2, WorkerResources(cpus=2, gpus=1))
    with pytest.raises(UserError, match="never hold more than 2"):
        choose_worker_group(3, 5)


def test_a_cross_validated_sweep_drops_a_trial_that_would_overrun(sweep_arguments, cli):
    space = {
        "folds": 2,
        "cost_aware": True,
        "set": {"train.seconds": 0.5},
        "params": {"train.x": {"low": 0, "high": 1}},
        "configurations": [{"train.fault": "slow"}],
    }
    cli(*sweep_arguments(concurrency=2, **space), "--trials", 8, "--timeout", 600)
    baseline, slow, *others = trials_of("s")
    assert (slow.state, slow.outcome.too_slow) == ("PRUNED", True)
    assert {trial.state for trial in [baseline, *others]} == {"COMPLETE"}
    assert [len(trial.outcome.folds) for trial in [baseline, *others]] == [2] * 7
    assert mlflow_differences("s") == []
