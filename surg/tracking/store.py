"""Which MLflow store is used: MLFLOW_TRACKING_URI, or else SQLite under SURG_HOME."""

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

# MLflow's defaults retry a dead server for minutes, and the record can catch up later.
IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1"}
TERSE = {
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


def _embedded_file() -> Path:
    return state_folder("mlflow") / "mlflow.db"


def _local_artifacts() -> Path:
    return state_folder("mlflow") / "artifacts"


def _sqlite_uri(file: Path) -> str:
    if not {"%", "?"} & set(str(file)):  # SQLAlchemy is slow to import
        return f"sqlite:///{file}"
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(file)).render_as_string()


def embedded_uri() -> str:
    return _sqlite_uri(_embedded_file())


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or embedded_uri()


def artifact_root() -> str | None:
    """A URI, or None where a server decides. A bare database would use the working folder."""
    if tracking_uri().startswith(("http:", "https:", "databricks")):
        return None
    if (storage := shared_storage()) is None:
        return _local_artifacts().as_uri()
    place = urlsplit(storage.uri)
    if not place.scheme:
        return Path(storage.uri, "artifacts").as_uri()
    # MLflow stores this URI, so it must hold neither keys nor options.
    return f"{place.scheme}://{place.netloc.rpartition('@')[2]}{place.path.rstrip('/')}/artifacts"


def _s3_variables() -> dict[str, str]:
    """MLflow's S3 client takes from the environment what pyarrow's takes from the URI."""
    storage = shared_storage()
    if storage is None or (place := urlsplit(storage.uri)).scheme != "s3":
        return {}
    options = dict(parse_qsl(place.query))
    endpoint = options.get("endpoint_override", "")
    if endpoint and "://" not in endpoint:
        endpoint = f"{options.get('scheme', 'https')}://{endpoint}"
    variables = {
        "MLFLOW_S3_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": unquote(place.username or ""),
        "AWS_SECRET_ACCESS_KEY": unquote(place.password or ""),
    }
    return {name: value for name, value in variables.items() if value}


def connect() -> "MlflowClient":
    for name, value in (IMPATIENT | TERSE).items():
        os.environ.setdefault(name, value)
    os.environ.update(_s3_variables())
    import mlflow

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    # Processes that open a new SQLite file together race in its migration.
    with FileLock(state_folder("mlflow") / "open.lock"):
        is_embedded = tracking_uri() == embedded_uri()
        if is_embedded and not _embedded_file().exists():
            _create_embedded()
        client = mlflow.MlflowClient(tracking_uri(), tracking_uri())
        if is_embedded:
            update_artifact_uris(_embedded_file(), _local_artifacts())
        return client


def _create_embedded() -> None:
    """Aside, and then moved in: MLflow never again opens a file whose migration was cut short."""
    from mlflow import MlflowClient

    with TemporaryDirectory(dir=state_folder("mlflow")) as folder:
        draft = Path(folder, "draft.db")
        MlflowClient(_sqlite_uri(draft)).search_experiments()
        draft.replace(_embedded_file())
