"""Which MLflow store is used: MLFLOW_TRACKING_URI, or else SQLite under SURG_HOME."""

import logging
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from surg.home import state_folder, without_credentials  # noqa: F401

if TYPE_CHECKING:
    from mlflow import MlflowClient

# MLflow's defaults retry a dead server for minutes, and the record can catch up later.
IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1"}
TERSE = {
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


def embedded_uri() -> str:
    return f"sqlite:///{state_folder('mlflow') / 'mlflow.db'}"


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or embedded_uri()


def artifact_root() -> Path | None:
    """None where a server decides. A bare database would put them in the working folder."""
    served = tracking_uri().startswith(("http:", "https:", "databricks"))
    return None if served else state_folder("mlflow") / "artifacts"


def connect() -> "MlflowClient":
    for name, value in (IMPATIENT | TERSE).items():
        os.environ.setdefault(name, value)
    import mlflow

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    # Processes that open a new SQLite file together race in its migration.
    with FileLock(state_folder("mlflow") / "open.lock"):
        return mlflow.MlflowClient(tracking_uri(), tracking_uri())
