"""What `mlflow.pyfunc.load_model` runs. MLflow stores a copy, so it imports nothing of surg."""

import runpy
from pathlib import Path
from typing import Any

import numpy as np
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel, PythonModelContext

BATCH = 8  # a larger request is worked through in parts, so that it needs no more memory


class Served(PythonModel):
    _skip_type_hint_validation = True  # the signature describes the input

    def load_context(self, context: PythonModelContext) -> None:
        bundle = Path(context.artifacts["bundle"])
        self.segmenter = runpy.run_path(str(bundle / "loader.py"))["load_segmenter"](bundle)

    def predict(self, context: Any, model_input: Any, params: Any = None) -> Any:
        """Batch × height × width × RGB, uint8 → batch × height × width class ids.

        Given the parameter `prompt`, a model that reads text gives 1 where that instrument is.
        """
        prompt = (params or {}).get("prompt")
        labels = np.zeros(model_input.shape[:3], np.uint8)
        for start in range(0, len(labels), BATCH):
            images = list(model_input[start : start + BATCH])
            labels[start : start + BATCH] = (
                [finding.mask for finding in self.segmenter.find(images, prompt)]
                if prompt
                else self.segmenter.segment(images)
            )
        return labels


set_model(Served())
