"""Watching a sweep from outside."""

import signal
import subprocess
import time

from surg.search.record import open_sweep, sweep_names
from surg.tracking.runs import IDENTITY_TAG
from surg.tracking.store import connect
from tests.support import ROOT, environment

MLFLOW_STATUS = {"COMPLETE": "FINISHED", "FAIL": "FAILED", "PRUNED": "KILLED", "WAITING": "KILLED"}


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "Waited in vain."
        time.sleep(0.1)
    return found


def start(*words, output=subprocess.DEVNULL):
    command = list(map(str, words))
    # A shell that runs the tests in the background makes its children ignore Ctrl-C.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(command, env=environment(), cwd=ROOT, stdout=output, stderr=output)
    finally:
        signal.signal(signal.SIGINT, earlier)


def trials_of(name):
    return open_sweep(name).trials() if name in sweep_names() else []


def mlflow_differences(name):
    """Between MLflow and the study: missing, doubled, stuck or differently scored runs."""
    record, client = open_sweep(name), connect()
    runs = client.search_runs([client.get_experiment_by_name(name).experiment_id], max_results=9999)
    problems = [f"{run.info.run_name} is running" for run in runs if run.info.status == "RUNNING"]
    metric = record.definition.space.objective.metric
    logged = sorted(
        (
            int(run.data.tags[IDENTITY_TAG].rpartition("/")[2]),
            run.info.status,
            run.data.metrics.get(metric),
        )
        for run in runs
        if "mlflow.parentRunId" in run.data.tags
    )
    studied = [(trial.number, MLFLOW_STATUS[trial.state], trial.value) for trial in record.trials()]
    return problems + ([] if logged == studied else [f"MLflow has {logged}, not {studied}"])
