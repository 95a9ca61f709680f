"""Connects to MLflow: at MLFLOW_TRACKING_URI, or else to the SQLite store in SURG_HOME."""

import logging
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, unquote, urlsplit

from filelock import FileLock

from surg.engine.storage import shared_storage
from surg.home import state_folder
from surg.tracking.migration import check_own_database, prepare_embedded_store, sqlite_uri
from surg.tracking.relocation import update_artifact_uris

if TYPE_CHECKING:
    from mlflow import MlflowClient

# By default MLflow retries a dead server for minutes. We can sync it from the record later.
FEW_RETRIES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1"}
QUIET_OUTPUT = {
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
DATABASE_URI = re.compile(r"(sqlite|postgresql|mysql|mssql)(\+\w+)?://")


def _embedded_file() -> Path:
    return state_folder("mlflow") / "mlflow.db"


def _local_artifacts() -> Path:
    return state_folder("mlflow") / "artifacts"


def embedded_uri() -> str:
    return sqlite_uri(_embedded_file())


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or embedded_uri()


def uses_tracking_server() -> bool:
    """Return whether MLflow is a tracking server, which has a UI of its own and may have logins."""
    return tracking_uri().startswith(("http:", "https:", "databricks"))


def artifact_root() -> str | None:
    """Return the URI under which artifacts are stored, or None if a tracking server decides.

    With only a database, MLflow would put them in the working folder.
    """
    if uses_tracking_server():
        return None
    storage = shared_storage()
    if storage is None:
        return _local_artifacts().as_uri()
    url = urlsplit(storage.uri)
    if not url.scheme:
        return Path(storage.uri, "artifacts").as_uri()
    # MLflow stores this URI, so it must hold neither credentials nor options.
    _, _, host = url.netloc.rpartition("@")
    return f"{url.scheme}://{host}{url.path.rstrip('/')}/artifacts"


def _s3_variables() -> dict[str, str]:
    """Return the environment variables that point MLflow's S3 client at the shared storage.

    pyarrow reads the endpoint and credentials from the URI, but MLflow does not.
    """
    storage = shared_storage()
    url = urlsplit(storage.uri if storage else "")
    if url.scheme != "s3":
        return {}
    options = dict(parse_qsl(url.query))
    endpoint = options.get("endpoint_override", "")
    if endpoint and "://" not in endpoint:
        endpoint = f"{options.get('scheme', 'https')}://{endpoint}"
    variables = {
        "MLFLOW_S3_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": unquote(url.username or ""),
        "AWS_SECRET_ACCESS_KEY": unquote(url.password or ""),
    }
    return {name: value for name, value in variables.items() if value}


def connect() -> "MlflowClient":
    """Return an MLflow client. The embedded store is first created, migrated or relocated."""
    for name, value in (FEW_RETRIES | QUIET_OUTPUT).items():
        os.environ.setdefault(name, value)
    os.environ.update(_s3_variables())
    import mlflow

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    # Processes that open a new SQLite file together race in its migration.
    with FileLock(state_folder("mlflow") / "open.lock"):
        is_embedded = tracking_uri() == embedded_uri()
        if is_embedded:
            prepare_embedded_store(_embedded_file())
        elif DATABASE_URI.match(tracking_uri()):
            check_own_database(tracking_uri())
        client = mlflow.MlflowClient(tracking_uri(), tracking_uri())
        if is_embedded:
            update_artifact_uris(_embedded_file(), _local_artifacts())
        return client
