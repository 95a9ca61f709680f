"""Connects to MLflow: at MLFLOW_TRACKING_URI, or else to the SQLite store in SURG_HOME."""

import logging
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, unquote, urlsplit

from filelock import FileLock

from surg.engine.storage import shared_storage
from surg.home import state_folder
from surg.tracking.relocation import update_artifact_uris

if TYPE_CHECKING:
    from mlflow import MlflowClient

# By default MLflow retries a dead server for minutes. We can sync it from the record later.
FEW_RETRIES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1"}
QUIET_OUTPUT = {
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


def _embedded_file() -> Path:
    return state_folder("mlflow") / "mlflow.db"


def _local_artifacts() -> Path:
    return state_folder("mlflow") / "artifacts"


def _sqlite_uri(file: Path) -> str:
    needs_quoting = "%" in str(file) or "?" in str(file)
    if not needs_quoting:  # SQLAlchemy is slow to import
        return f"sqlite:///{file}"
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(file)).render_as_string()


def embedded_uri() -> str:
    return _sqlite_uri(_embedded_file())


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or embedded_uri()


def artifact_root() -> str | None:
    """Return the URI under which artifacts are stored, or None if a tracking server decides.

    With only a database, MLflow would put them in the working folder.
    """
    if tracking_uri().startswith(("http:", "https:", "databricks")):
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
    """Return an MLflow client. Create the embedded store if needed, or update it after a move."""
    for name, value in (FEW_RETRIES | QUIET_OUTPUT).items():
        os.environ.setdefault(name, value)
    os.environ.update(_s3_variables())
    import mlflow

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    # Processes that open a new SQLite file together race in its migration.
    with FileLock(state_folder("mlflow") / "open.lock"):
        is_embedded = tracking_uri() == embedded_uri()
        if is_embedded and not _embedded_file().exists():
            _create_embedded_store()
        client = mlflow.MlflowClient(tracking_uri(), tracking_uri())
        if is_embedded:
            update_artifact_uris(_embedded_file(), _local_artifacts())
        return client


def _create_embedded_store() -> None:
    """Create the SQLite store in a temporary folder, and then move it into place.

    MLflow can never again open a file whose migration was interrupted.
    """
    from mlflow import MlflowClient

    with TemporaryDirectory(dir=state_folder("mlflow")) as folder:
        draft = Path(folder, "draft.db")
        MlflowClient(_sqlite_uri(draft)).search_experiments()
        draft.replace(_embedded_file())
