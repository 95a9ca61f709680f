"""Packaging the model that an `evaluate` stage scored."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from surg.continual import deeplab, segmenter
from surg.continual.model import BACKBONE_FILE, HEAD_FILE
from surg.continual.scoring import score
from surg.data.frames import Frames
from surg.data.store import Dataset
from surg.metrics.counts import Tables
from surg.pipeline.bundle import write_bundle
from surg.pipeline.cache import Entry
from surg.pipeline.decode import FRAMES_FILE
from surg.pipeline.stage import Node
from surg.pipeline.surgcss.finish import Evaluate
from surg.training.weights import read_facts


def package_model(
    evaluate: Node,
    entries: Mapping[str, Entry],
    dataset: Dataset,
    size: tuple[int, int],
    folder: Path,
) -> None:
    assert isinstance(evaluate.stage, Evaluate)
    for role, name in (("model", BACKBONE_FILE), ("head", HEAD_FILE)):
        shutil.copyfile(entries[evaluate.parents[role]].path(name), folder / name)
    write_bundle(
        folder,
        classes=dataset.classes,
        code=[deeplab, segmenter],
        requirements=["numpy", "pillow", "safetensors", "timm", "torch"],
        facts={
            "size": size,
            "channels": evaluate.stage.channels,
            "backbone": read_facts(folder / BACKBONE_FILE),
            "head": read_facts(folder / HEAD_FILE),
        },
    )


def rescore_model(
    packaged: Any, evaluate: Node, entries: Mapping[str, Entry], split: str
) -> tuple[dict[str, float], Tables]:
    stage, frames = evaluate.stage, Frames(entries["data"].path(FRAMES_FILE))
    assert isinstance(stage, Evaluate)
    result = score(
        lambda rows: packaged.coarse_logits(frames.images(rows)),
        frames,
        split,
        stage.channels,
        stage.base_count,
    )
    return result.metrics, result.counts
