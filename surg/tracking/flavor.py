"""Wrapping a bundle as an MLflow model."""

import os
import shutil
import warnings
from importlib import metadata
from pathlib import Path

import numpy as np

from surg.pipeline.bundle import bundle_facts
from surg.tracking.store import tracking_uri


def save_for_mlflow(bundle: Path, path: Path, *, reads_text: bool) -> None:
    import mlflow
    from mlflow.models import ModelSignature
    from mlflow.types import ParamSchema, ParamSpec, Schema, TensorSpec

    mlflow.set_tracking_uri(tracking_uri())  # it would otherwise make a store in the working folder
    # It would copy the uv project of the working folder, whose lock file may require surg.
    os.environ["MLFLOW_UV_AUTO_DETECT"] = "false"
    for compiled in list(bundle.rglob("__pycache__")):
        shutil.rmtree(compiled)
    packages = ["mlflow", *bundle_facts(bundle)["requirements"]]
    # It asks for an example and for type hints, though the signature says all that they would.
    with warnings.catch_warnings(record=True):  # a filter would not do: MLflow resets them
        mlflow.pyfunc.save_model(
            str(path),
            python_model=str(Path(__file__).with_name("served.py")),
            artifacts={"bundle": str(bundle)},
            signature=ModelSignature(
                Schema([TensorSpec(np.dtype(np.uint8), (-1, -1, -1, 3))]),
                Schema([TensorSpec(np.dtype(np.uint8), (-1, -1, -1))]),
                ParamSchema([ParamSpec("prompt", "string", "")]) if reads_text else None,  # type: ignore[arg-type]
            ),
            pip_requirements=[_pinned(name) for name in packages],
        )


def _pinned(package: str) -> str:
    # A local version, such as torch's +cpu, is on no public index.
    return f"{package}=={metadata.version(package).partition('+')[0]}"
