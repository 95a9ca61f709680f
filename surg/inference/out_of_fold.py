"""Stores a fold's predictions, so that ensembles can be scored without running any model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from surg.continual.scoring import Predictor
from surg.data.store.frames import Pixels, Rows
from surg.models.ensemble import average_logits

PREDICTIONS_FILE = "predictions.npz"  # an array for each frame, named by its row
# A log-probability is stored as a byte. Clipping the unlikely classes lets the file compress.
MIN_LOG_PROBABILITY = -8.0
STEPS_PER_UNIT = 16


class PredictionRecorder:
    """A predictor that keeps what another one returns."""

    def __init__(self, predict: Predictor) -> None:
        self._predict = predict
        self._by_row: dict[str, Pixels] = {}

    def __call__(self, rows: Rows) -> Tensor:
        logits = self._predict(rows)
        clipped = logits.log_softmax(1).clamp(min=MIN_LOG_PROBABILITY)
        stored = (-STEPS_PER_UNIT * clipped).round().byte().cpu().numpy()
        self._by_row.update(zip(map(str, rows), stored, strict=True))
        return logits

    def save(self, path: Path) -> None:
        np.savez_compressed(path, allow_pickle=False, **self._by_row)


class StoredPredictions:
    """A predictor that answers for each frame with the model that was not trained on it."""

    def __init__(self, fold_files: Sequence[Path]) -> None:
        files = [np.load(path) for path in fold_files]
        self._file_by_row = {int(name): file for file in files for name in file.files}

    def __call__(self, rows: Rows) -> Tensor:
        stored = np.stack([self._file_by_row[row][str(row)] for row in rows.tolist()])
        return torch.from_numpy(stored).float() / -STEPS_PER_UNIT


def averaged(predictors: Sequence[Predictor], frame_size: tuple[int, int]) -> Predictor:
    """Return a predictor that averages these, as a packaged ensemble does."""
    return lambda rows: average_logits([predict(rows) for predict in predictors], frame_size)
