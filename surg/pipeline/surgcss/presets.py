"""Sizes of the SurgCSS recipe. `small` is the recipe's own defaults."""

from typing import Any

DEMO: dict[str, Any] = {
    "data.size": (64, 112),
    "model.backbone": "resnet10t",
    "model.weights": "random",
    "model.channels": 48,
    "model.aspp_rates": (1, 2, 3),
    "base.lr": 3e-3,
    "base.min_updates": 300,
    "base.epochs": 0,
    "incremental.min_updates": 60,
    "incremental.epochs": 0,
    "rebalance.lr": 3e-3,
}

_PUBLISHED_SCHEDULE = {
    "optimizer": "sgd",
    "decay": "poly",
    "batch_size": 12,
    "min_updates": 1,
    "max_updates": None,
    "classifier_lr_scale": 1.0,
    "freeze_norm": False,
}
_PUBLISHED_STEP = _PUBLISHED_SCHEDULE | {
    "epochs": 20,
    "backbone_lr_scale": 1.0,
    "flip": False,
    "keep": "best",
}

PAPER: dict[str, Any] = {
    "data.size": (224, 224),
    "model.backbone": "resnet101.tv_in1k",
    "model.channels": 256,
    "model.aspp_rates": (6, 12, 18),
    **{f"base.{key}": value for key, value in _PUBLISHED_STEP.items()},
    "base.lr": 0.06,
    **{f"incremental.{key}": value for key, value in _PUBLISHED_STEP.items()},
    "incremental.lr": 0.006,
    "blend.samples": 1000,
    **{f"rebalance.{key}": value for key, value in _PUBLISHED_SCHEDULE.items()},
    "rebalance.lr": 0.006,
    "rebalance.epochs": 3,
}

PRESETS: dict[str, dict[str, Any]] = {"demo": DEMO, "small": {}, "paper": PAPER}
