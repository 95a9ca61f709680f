"""What a packaged text-prompted model holds: its code, its files, its prompts and thresholds."""

import pkgutil
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from surg.engine.entry import CacheEntry
from surg.models import cpu_ops
from surg.rosis import model
from surg.rosis.model.combine import CombineRule
from surg.rosis.model.predictor import NETWORK_FILE, TOKENIZER_FILE

REQUIREMENTS = ["numpy", "pillow", "safetensors", "timm", "tokenizers", "torch", "transformers"]


def inference_modules() -> list[ModuleType]:
    """Return the modules that a packaged model carries."""
    modules = pkgutil.iter_modules(model.__path__, f"{model.__name__}.")
    return [cpu_ops, *(import_module(module.name) for module in modules)]


def copy_trained_model(trained: CacheEntry, folder: Path) -> None:
    """Copy the weights and the tokenizer from a `train` stage's outputs."""
    for name in (NETWORK_FILE, TOKENIZER_FILE):
        shutil.copyfile(trained.path(name), folder / name)


def segmenter_metadata(
    *,
    size: tuple[int, int],
    class_ids: Sequence[int],
    first_pass_prompts: Sequence[Sequence[str]],
    location_prompts: Sequence[Sequence[str]],
    rule: CombineRule,
) -> dict[str, Any]:
    """Return the entries of `model.json` that `PromptedSegmenter` needs.

    The prompts have a row per class. Without location prompts there is no second pass.
    """
    return {
        "size": size,
        "class_ids": class_ids,
        "first_prompts": first_pass_prompts,
        "location_prompts": location_prompts,
        "rule": asdict(rule),
    }
