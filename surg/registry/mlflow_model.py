"""Saves a bundle as an MLflow pyfunc model."""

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


def save_mlflow_model(bundle: Path, path: Path, *, accepts_prompt: bool) -> None:
    """Write an MLflow model that serves the bundle into the new folder `path`."""
    import mlflow
    from mlflow.models import ModelSignature
    from mlflow.types import ParamSchema, ParamSpec, Schema, TensorSpec

    # MLflow would copy the uv project of the working folder, whose lock file may require surg.
    os.environ["MLFLOW_UV_AUTO_DETECT"] = "false"
    for bytecode_folder in list(bundle.rglob("__pycache__")):
        shutil.rmtree(bytecode_folder)
    packages = ["mlflow", *read_bundle_metadata(bundle)["requirements"]]

    images = Schema([TensorSpec(np.dtype(np.uint8), (-1, -1, -1, 3))])  # batch × H × W × RGB
    labels = Schema([TensorSpec(np.dtype(np.uint8), (-1, -1, -1))])  # batch × H × W
    prompt = ParamSpec("prompt", "string", "")
    params = ParamSchema([prompt]) if accepts_prompt else None

    # MLflow warns that there is no input example or type hint, though the signature suffices.
    # It resets warning filters, so the warnings are recorded instead of ignored.
    with warnings.catch_warnings(record=True), _surg_tracking_uri(), TemporaryDirectory() as temp:
        # A copy, since the model records this path, which may hold the user's name.
        model_code = shutil.copy(Path(__file__).with_name("served.py"), temp)
        mlflow.pyfunc.save_model(
            str(path),
            python_model=model_code,
            artifacts={"bundle": str(bundle)},
            signature=ModelSignature(images, labels, params),  # type: ignore[arg-type]
            pip_requirements=[_pinned_requirement(name) for name in packages],
        )


@contextmanager
def _surg_tracking_uri() -> Iterator[None]:
    """Point MLflow at surg's store for a while, unless the caller has set a tracking URI.

    MLflow would otherwise create a store in the working folder.
    """
    import mlflow

    if mlflow.is_tracking_uri_set():
        yield
        return
    mlflow.set_tracking_uri(tracking_uri())
    try:
        yield
    finally:
        mlflow.set_tracking_uri(None)  # type: ignore[arg-type]


def _pinned_requirement(package: str) -> str:
    # A local version, such as torch's +cpu, is on no public index.
    public_version = metadata.version(package).partition("+")[0]
    return f"{package}=={public_version}"
