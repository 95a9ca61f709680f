"""Serves the MLflow UI on the local store, and builds links into it."""

import os
import sys
from collections.abc import Mapping
from typing import NoReturn

from surg.redact import without_credentials
from surg.tracking.experiments import experiment_id_of_run
from surg.tracking.permissions import explain_outage, explain_refusals
from surg.tracking.runs import view_link
from surg.tracking.store import artifact_root, connect, tracking_uri, uses_tracking_server


def ui_url(port: int) -> str:
    return (
        without_credentials(tracking_uri())
        if uses_tracking_server()
        else f"http://127.0.0.1:{port}"
    )


def view_urls(address: str, run_ids: Mapping[str, str | None]) -> dict[str, str]:
    """Return the URL of each sweep's table of trials, given the id of its parent run.

    A sweep is left out if MLflow does not have it, or does not show it to this user.
    """
    urls = {}
    with explain_outage(), explain_refusals("read experiments"):
        client = connect()
        for sweep, run_id in run_ids.items():
            if experiment_id := experiment_id_of_run(client, run_id):
                urls[sweep] = f"{address.rstrip('/')}/{view_link(experiment_id)}"
    return urls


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
