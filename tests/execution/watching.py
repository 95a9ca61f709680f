"""Helpers that start a sweep in another process, and watch it."""

import signal
import subprocess
import time
from typing import NamedTuple

import yaml

from surg.search.record import open_sweep, sweep_names
from surg.tracking.runs import IDENTITY_TAG
from surg.tracking.store import connect
from tests.support import ROOT, environment

MLFLOW_STATUS = {"COMPLETE": "FINISHED", "FAIL": "FAILED", "PRUNED": "KILLED", "WAITING": "KILLED"}


def wait_for(condition, seconds=180):
    """Poll the condition until its result is true, and return that result."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition did not hold within {seconds} s."
        time.sleep(0.1)
    return result


def start(*words, output=subprocess.DEVNULL):
    """Start a program in the background, and return its process."""
    command = list(map(str, words))
    # A shell that runs the tests in the background makes its children ignore Ctrl-C.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(command, env=environment(), cwd=ROOT, stdout=output, stderr=output)
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def trials_of(name):
    return open_sweep(name).trials() if name in sweep_names() else []


def mlflow_differences(name):
    """List a sweep's MLflow runs that are missing, duplicated, stuck or unlike the study's."""
    record = open_sweep(name)
    client = connect()
    experiment_id = client.get_experiment_by_name(name).experiment_id
    runs = client.search_runs([experiment_id], max_results=9999)
    problems = [f"{run.info.run_name} is running" for run in runs if run.info.status == "RUNNING"]

    # Each of these lists has a (number, status, value) per trial.
    metric = record.definition.space.objective.metric
    logged = []
    for run in runs:
        if "mlflow.parentRunId" in run.data.tags:
            number = int(run.data.tags[IDENTITY_TAG].rpartition("/")[2])
            logged.append((number, run.info.status, run.data.metrics.get(metric)))
    logged.sort()
    expected = [
        (trial.number, MLFLOW_STATUS[trial.state], trial.value) for trial in record.trials()
    ]
    if logged != expected:
        problems.append(f"MLflow has {logged}, not {expected}")
    return problems


class StageStart(NamedTuple):
    """A line of the log that the stand-in pipeline writes."""

    stage: str
    setting: str  # `x` for train, `fault` for evaluate
    pid: str
    gpus: str


def stage_starts(folder):
    log = folder / "log"
    lines = log.read_text().splitlines() if log.exists() else []
    return [StageStart(*line.split()) for line in lines]


def standin_arguments(folder, name="s", **space):
    """Write a space for the stand-in pipeline, and return the arguments that sweep it."""
    content = {"recipe": "standin", "objective": {"metric": "val/score"}} | space
    (folder / "space.yaml").write_text(yaml.safe_dump(content))
    return ["sweep", folder / "space.yaml", "--data", "tiny", "--name", name]
