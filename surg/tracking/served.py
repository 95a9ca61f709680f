"""What `mlflow.pyfunc.load_model` runs. MLflow stores a copy, so it imports nothing of surg."""

import runpy
from pathlib import Path
from typing import Any

import numpy as np
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel, PythonModelContext


class Served(PythonModel):
    _skip_type_hint_validation = True  # the signature describes the input

    def load_context(self, context: PythonModelContext) -> None:
        bundle = Path(context.artifacts["bundle"])
        self.segmenter = runpy.run_path(str(bundle / "loader.py"))["load_segmenter"](bundle)

    def predict(self, context: Any, model_input: Any, params: Any = None) -> Any:
        """Batch × height × width × RGB, uint8 → batch × height × width class ids."""
        return np.stack(self.segmenter.segment(list(model_input)))


set_model(Served())
