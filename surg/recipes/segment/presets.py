"""The presets of the `segment` recipe. The recipe's defaults are those of `foundation`."""

from typing import Any

from surg.engine.dotted_keys import flatten
from surg.recipes.surgcss.presets import DEMO as SURGCSS_DEMO
from surg.recipes.surgcss.presets import FOUNDATION_MODEL, FOUNDATION_TRAINING

FOUNDATION: dict[str, Any] = {
    **FOUNDATION_MODEL,
    **flatten({"train": FOUNDATION_TRAINING}),
    "train.optimizer": "muon",
    "train.lr": 0.01,
    "train.min_updates": 450,
}

SMALL: dict[str, Any] = {
    "data.size": (128, 224),
    "model.backbone": "resnet18.a1_in1k",
    "model.frozen": False,
    "model.decoder": "deeplab",
    "model.channels": 96,
    "model.dropout": 0.0,
    "train.optimizer": "adamw",
    "train.lr": 3e-3,
    "train.backbone_lr_scale": 1.0,
    "train.layer_decay": 1.0,
    "train.min_updates": 800,
    "train.flip": True,
    "train.warp": 0.25,
    "train.colour": 0.3,
}

DEMO: dict[str, Any] = {
    **SMALL,
    **{key: value for key, value in SURGCSS_DEMO.items() if key.startswith(("data.", "model."))},
    "train.min_updates": 300,
    "train.epochs": 0,
    "train.warp": 0.0,
    "train.colour": 0.0,
}

PRESETS: dict[str, dict[str, Any]] = {"demo": DEMO, "foundation": FOUNDATION, "small": SMALL}
