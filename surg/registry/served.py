"""The model class that `mlflow.pyfunc.load_model` runs.

Each promoted model holds a copy of this file, so it must import nothing of surg.
"""

import runpy
from pathlib import Path
from typing import Any

import numpy as np
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel, PythonModelContext

BATCH_SIZE = 8  # a larger request is split, which limits the memory that it needs


class BundleModel(PythonModel):
    _skip_type_hint_validation = True  # the signature describes the input

    def load_context(self, context: PythonModelContext) -> None:
        bundle = Path(context.artifacts["bundle"])
        loader = runpy.run_path(str(bundle / "loader.py"))
        self.segmenter = loader["load_segmenter"](bundle)

    def predict(self, context: Any, model_input: Any, params: Any = None) -> Any:
        """Return class ids (batch × height × width) for RGB frames (batch × height × width × 3).

        With the parameter `prompt`, a text-prompted model returns that instrument's mask.
        """
        prompt = (params or {}).get("prompt")
        labels = np.zeros(model_input.shape[:3], np.uint8)
        for start in range(0, len(labels), BATCH_SIZE):
            batch = slice(start, start + BATCH_SIZE)
            images = list(model_input[batch])
            if prompt:
                labels[batch] = [result.mask for result in self.segmenter.find(images, prompt)]
            else:
                labels[batch] = self.segmenter.segment(images)
        return labels


set_model(BundleModel())
