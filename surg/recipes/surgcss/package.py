"""Packaging the model that an `evaluate` stage scored."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from surg.continual.scoring import score_split
from surg.data.store.dataset import Dataset
from surg.data.store.frames import Frames
from surg.engine.entry import CacheEntry
from surg.inference.bundle import write_bundle
from surg.metrics.counts import Tables
from surg.models import cpu_ops, deeplab, segmenter
from surg.models.build import BACKBONE_FILE, HEAD_FILE
from surg.models.weights import read_metadata
from surg.pipeline.stage import Node
from surg.recipes.decode import FRAMES_FILE
from surg.recipes.surgcss.evaluate import Evaluate


def package_model(
    evaluate: Node,
    entries: Mapping[str, CacheEntry],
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
        code=[cpu_ops, deeplab, segmenter],
        requirements=["numpy", "pillow", "safetensors", "timm", "torch"],
        facts={
            "size": size,
            "channels": evaluate.stage.channels,
            "backbone": read_metadata(folder / BACKBONE_FILE),
            "head": read_metadata(folder / HEAD_FILE),
        },
    )


def rescore_model(
    packaged: Any, evaluate: Node, entries: Mapping[str, CacheEntry], split: str
) -> tuple[dict[str, float], Tables]:
    stage, frames = evaluate.stage, Frames(entries["data"].path(FRAMES_FILE))
    assert isinstance(stage, Evaluate)
    result = score_split(
        lambda rows: packaged.coarse_logits(frames.images(rows)),
        frames,
        split,
        stage.channels,
        stage.base_count,
    )
    return result.metrics, result.counts
