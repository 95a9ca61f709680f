"""A model that stands alone: a folder with its weights, its facts and its own inference code.

The code's `segmenter.py` defines `Segmenter(folder, device)`, which has `classes` (names in id
order) and `segment(images)` (RGB frames of any size → maps of class ids). Its modules import one
another relatively, and nothing of surg.
"""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from surg.data.frames import Frames
from surg.data.overlay import PALETTE
from surg.data.runs import Runs
from surg.data.store import Dataset
from surg.metrics.tally import Tally
from surg.pipeline import loader

FORMAT_VERSION = 1
FACTS_FILE = "model.json"
LOADER_FILE = "loader.py"
NATIVE_BATCH = 8


def write_bundle(
    folder: Path,
    *,
    classes: Sequence[str],
    code: Sequence[ModuleType],
    requirements: Sequence[str],
    facts: Mapping[str, Any],
) -> None:
    """All but the weights. `requirements` names the packages that `code` imports."""
    (folder / loader.CODE_FOLDER).mkdir()
    for module in code:
        shutil.copy(str(module.__file__), folder / loader.CODE_FOLDER)
    shutil.copy(loader.__file__, folder / LOADER_FILE)
    common = {
        "format": FORMAT_VERSION,
        "classes": list(classes),
        "colours": PALETTE[: len(classes)].tolist(),
        "requirements": list(requirements),
    }
    (folder / FACTS_FILE).write_text(json.dumps(common | dict(facts), indent=2), "utf-8")


def bundle_facts(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / FACTS_FILE).read_text("utf-8")))


def native_metrics(
    segmenter: Any, dataset: Dataset, frames: Frames, split: str
) -> dict[str, float]:
    """Both sets of metrics at annotation resolution: what `surg score` gives for its label maps."""
    rows = frames.rows(split)
    tally = Tally(dataset.classes, frames.video[rows])
    for start in range(0, len(rows), NATIVE_BATCH):
        batch = rows[start : start + NATIVE_BATCH].tolist()
        predicted = segmenter.segment([np.asarray(dataset.image(row)) for row in batch])
        for row, labels in zip(batch, predicted, strict=True):
            video, truth = frames.video[row], Runs.of(np.asarray(dataset.mask(row)))
            tally.add(video, truth, Runs.of(labels), frames.unlabelled[video])
    metrics = tally.frame_metrics() | tally.pooled_metrics()
    return {f"native/{split}/{name}": value for name, value in metrics.items()}
