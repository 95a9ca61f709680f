"""Finding a promoted model."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from surg.errors import UserError, suggest
from surg.tracking.store import connect, tracking_uri

BUNDLE_PATH = "artifacts/bundle"  # within an MLflow model


@contextmanager
def fetched_bundle(model: str) -> Iterator[Path]:
    """`model` is `models:/NAME@ALIAS`, `models:/NAME/VERSION`, or a downloaded model's folder."""
    if (Path(model) / BUNDLE_PATH).is_dir():
        yield Path(model) / BUNDLE_PATH
        return
    if not (parts := re.fullmatch(r"models:/([^/@]+)(?:@([\w-]+)|/(\d+))", model)):
        raise UserError(f"'{model}' is no model. Write models:/NAME@champion, or give its folder.")
    name, alias, version = parts.groups()
    client = connect()
    known = {entry.name: entry for entry in client.search_registered_models(max_results=1000)}
    if name not in known:
        raise UserError(f"No model is named '{name}'. {suggest(name, known)}")
    if alias and alias not in (aliases := client.get_registered_model(name).aliases):
        raise UserError(f"The model '{name}' has no alias '{alias}'. {suggest(alias, aliases)}")
    from mlflow.artifacts import download_artifacts
    from mlflow.exceptions import MlflowException

    try:
        source = client.get_model_version_download_uri(name, version or aliases[alias])
    except MlflowException as error:
        raise UserError(f"The model '{name}' has no version {version}.") from error
    with TemporaryDirectory() as folder:
        uri = f"{source}/{BUNDLE_PATH}"
        yield Path(download_artifacts(uri, dst_path=folder, tracking_uri=tracking_uri()))
