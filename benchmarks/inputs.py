"""What the benchmarks run on: generated frames that nothing was tuned to, in two sizes."""

from dataclasses import dataclass, field
from typing import Any

from surg.data.phantom import make_phantom
from surg.data.store.catalog import dataset_names

SEED = 2027
SCALES = {"small": 1, "large": 10}
BLEND_SAMPLES, HEAD_UPDATES = 100, 60  # times the scale; ten times these are the `small` preset's
# Time does not depend on how good a model is. These suffice for scores that differ between trials.
BRIEF_SURGCSS = {"data.task": "5-1", "base.max_updates": 120, "incremental.max_updates": 20}
SMALL_PRESET = {"model.frozen": False}  # a trained encoder makes it the default
BRIEF_ROSIS = {"train.max_updates": 80}
ONE_ROSIS_MODEL = {
    "train.kinds": ["name", "description", "location"],
    "train.negative_ratio": 1.0,
    "model.token_count": 20,
    "predict.name": "The {name}",
}


@dataclass(frozen=True)
class Input:
    label: str
    data: str
    settings: dict[str, Any] = field(default_factory=dict)
    scale: int = 1


def _generated(name, train, val):
    if name not in dataset_names():
        make_phantom(name, {"train": train, "val": val}, SEED)
    return name


def surgcss_input(label):
    scale = SCALES[label]
    updates = {f"rebalance.{bound}_updates": HEAD_UPDATES * scale for bound in ("min", "max")}
    settings = SMALL_PRESET | BRIEF_SURGCSS | updates | {"blend.samples": BLEND_SAMPLES * scale}
    return Input(label, _generated(label, 12 * scale, 4 * scale), settings, scale)


def rosis_input(label):
    """Return an input with fewer frames, since each frame gets 36 prompts."""
    scale = SCALES[label]
    data = _generated(f"{label}-prompts", 6 * scale, scale)
    return Input(label, data, BRIEF_ROSIS | ONE_ROSIS_MODEL, scale)
