"""Wrapping a bundle as an MLflow model."""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from surg.inference.bundle import read_bundle_metadata
from surg.tracking.store import tracking_uri


def save_for_mlflow(bundle: Path, path: Path, *, reads_text: bool) -> None:
    import mlflow
    from mlflow.models import ModelSignature
    from mlflow.types import ParamSchema, ParamSpec, Schema, TensorSpec

    # It would copy the uv project of the working folder, whose lock file may require surg.
    os.environ["MLFLOW_UV_AUTO_DETECT"] = "false"
    for compiled in list(bundle.rglob("__pycache__")):
        shutil.rmtree(compiled)
    packages = ["mlflow", *read_bundle_metadata(bundle)["requirements"]]
    # It asks for an example and for type hints, though the signature says all that they would.
    # A filter would not silence that: MLflow resets them.
    with warnings.catch_warnings(record=True), _our_store(), TemporaryDirectory() as scratch:
        mlflow.pyfunc.save_model(
            str(path),
            # A copy, since the model records this path, which may hold the user's name.
            python_model=shutil.copy(Path(__file__).with_name("served.py"), scratch),
            artifacts={"bundle": str(bundle)},
            signature=ModelSignature(
                Schema([TensorSpec(np.dtype(np.uint8), (-1, -1, -1, 3))]),
                Schema([TensorSpec(np.dtype(np.uint8), (-1, -1, -1))]),
                ParamSchema([ParamSpec("prompt", "string", "")]) if reads_text else None,  # type: ignore[arg-type]
            ),
            pip_requirements=[_pinned(name) for name in packages],
        )


@contextmanager
def _our_store() -> Iterator[None]:
    """MLflow would make a store in the working folder. A notebook gets its default back."""
    import mlflow

    if mlflow.is_tracking_uri_set():
        yield
        return
    mlflow.set_tracking_uri(tracking_uri())
    try:
        yield
    finally:
        mlflow.set_tracking_uri(None)  # type: ignore[arg-type]


def _pinned(package: str) -> str:
    # A local version, such as torch's +cpu, is on no public index.
    return f"{package}=={metadata.version(package).partition('+')[0]}"
