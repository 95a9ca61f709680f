"""Serves the MLflow UI on the local store, and builds links into it."""

import os
import sys
from typing import NoReturn

from surg.redact import without_credentials
from surg.tracking.runs import view_link
from surg.tracking.store import artifact_root, connect, tracking_uri


def uses_tracking_server() -> bool:
    """Return whether MLflow is a tracking server, which has a UI of its own."""
    return artifact_root() is None


def ui_url(port: int) -> str:
    return (
        without_credentials(tracking_uri())
        if uses_tracking_server()
        else f"http://127.0.0.1:{port}"
    )


def view_urls(address: str, sweeps: list[str]) -> dict[str, str]:
    """Return the URL of each sweep's table of trials, for the sweeps that MLflow has."""
    client = connect()
    experiments = {name: client.get_experiment_by_name(name) for name in sweeps}
    return {
        name: f"{address.rstrip('/')}/{view_link(experiment.experiment_id)}"
        for name, experiment in experiments.items()
        if experiment
    }


def serve_ui(port: int) -> NoReturn:
    """Replace this process with the MLflow server, so that signals reach it directly."""
    connect()  # creates the tables, if nothing has yet
    root = artifact_root()
    assert root is not None
    # The defaults start several servers and job runners, which take 2.6 GB.
    environment = os.environ | {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "PYTHONWARNINGS": "ignore",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
        "MLFLOW_BACKEND_STORE_URI": tracking_uri(),  # any user could read it in an argument
    }
    options = ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    options += ["--default-artifact-root", root, "--no-serve-artifacts"]
    options += ["--uvicorn-opts", "--log-level warning"]
    sys.stdout.flush()
    os.execve(sys.executable, [sys.executable, "-m", "mlflow", "server", *options], environment)
