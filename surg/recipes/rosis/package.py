"""Packaging a trained model with the prompts and the rule that its trial was scored with."""

import pkgutil
import shutil
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

from surg.data.store.dataset import Dataset
from surg.data.store.frames import Frames
from surg.engine.entry import CacheEntry
from surg.inference.bundle import write_bundle
from surg.metrics.counts import Tables
from surg.metrics.frame_iou import Rules
from surg.recipes.decode import FRAMES_FILE
from surg.recipes.rosis.planner import Planner
from surg.rosis import model
from surg.rosis.model.prompter import NETWORK_FILE, TOKENIZER_FILE
from surg.rosis.scoring import annotations, score

REQUIREMENTS = ["numpy", "pillow", "safetensors", "timm", "tokenizers", "torch", "transformers"]


def package_model(planner: Planner, trained: CacheEntry, folder: Path) -> None:
    for name in (NETWORK_FILE, TOKENIZER_FILE):
        shutil.copyfile(trained.path(name), folder / name)
    wording, names = planner.wording, planner.names()
    by_kind = [wording.texts(names, kind).flat() for kind in planner.first_kinds]
    modules = pkgutil.iter_modules(model.__path__, f"{model.__name__}.")
    write_bundle(
        folder,
        classes=planner.dataset.classes,
        code=[import_module(module.name) for module in modules],
        requirements=REQUIREMENTS,
        facts={
            "size": planner.recipe.data.size,
            "class_ids": planner.class_ids(planner.dataset),
            "first_prompts": list(zip(*by_kind, strict=True)),
            "location_prompts": wording.texts(names, "location").rows if planner.refines else [],
            "rule": asdict(planner.rule),
        },
    )


def rescore_model(
    packaged: Any, data: CacheEntry, dataset: Dataset, split: str, rules: Rules
) -> tuple[dict[str, float], Tables]:
    frames = Frames(data.path(FRAMES_FILE))
    rows = frames.rows(split)
    result = score(
        (next(packaged.assess(frames.images(row))) for row in rows[:, None]),
        annotations(dataset, rows),
        frames,
        rows,
        class_ids=packaged.class_ids,
        threshold=packaged.rule.mask_threshold,
        rules=rules,
    )
    return {f"{split}/{name}": value for name, value in result.metrics.items()}, result.counts
