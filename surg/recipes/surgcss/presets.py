"""The presets of the SurgCSS recipe. `small` is empty, since it is the recipe's defaults."""

from typing import Any

from surg.engine.dotted_keys import flatten

DEMO: dict[str, Any] = {
    "data.size": (64, 112),
    "model.backbone": "resnet10t",
    "model.weights": "random",
    "model.channels": 48,
    "model.aspp_rates": (1, 2, 3),
    "base.lr": 3e-3,
    "base.min_updates": 300,
    "base.epochs": 0,
    "base.flip": True,
    "base.warp": 0.0,
    "incremental.lr": 1e-3,
    "incremental.backbone_lr_scale": 0.2,
    "incremental.flip": True,
    "incremental.min_updates": 60,
    "incremental.epochs": 0,
    "inpaint.ldm.vae.min_updates": 200,
    "inpaint.ldm.unet.min_updates": 600,
    "inpaint.ddpm.unet.min_updates": 600,
    "blend.samples": 500,
    "blend.flip": True,
    "rebalance.lr": 3e-3,
    "rebalance.min_updates": 190,
}

# The `segment` recipe starts from these two as well.
FOUNDATION_MODEL: dict[str, Any] = {
    "data.size": (336, 588),
    "model.backbone": "vit_small_patch14_dinov2.lvd142m",
    "model.frozen": True,
    "model.decoder": "conv",
    "model.channels": 64,
    "model.dropout": 0.3,
}
FOUNDATION_TRAINING: dict[str, Any] = {
    "lr": 3e-3,
    "min_updates": 400,
    "max_updates": 6000,
    "loss": "cross_entropy+dice",
    "coarse_loss": True,
    "sampling": "sqrt",
    "flip": False,
    "warp": 0.0,
    # These two count only with `model.frozen=false`.
    "backbone_lr_scale": 0.02,
    "layer_decay": 0.8,
}

FOUNDATION: dict[str, Any] = {
    **FOUNDATION_MODEL,
    **flatten({"base": FOUNDATION_TRAINING}),
    "incremental.coarse_loss": True,
    "memory.per_class": 300,
    "memory.features": True,
    "inpaint.count": 100,
    "rebalance.lr": 3e-3,
    "rebalance.min_updates": 400,
    "rebalance.freeze_norm": False,
    "rebalance.ignore_leftovers": True,
    "postprocess.enabled": True,
}

# The paper's memory, blending and loss, which suit any model and schedule.
PUBLISHED_REBALANCING: dict[str, Any] = {
    "memory.per_class": 10,
    "inpaint.count": 50,
    "blend.mode": "class_aware",
    "blend.scale": 1.3,
    "blend.flip": True,
    "blend.shift": None,
    "blend.colour_match": 0.0,
    "rebalance.dice": 0.0,
    "rebalance.coarse_loss": False,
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
    "warp": 0.0,
    "keep": "best",
}

PAPER: dict[str, Any] = {
    "data.size": (224, 224),
    "model.backbone": "resnet101.tv_in1k",
    "model.channels": 256,
    "model.aspp_rates": (6, 12, 18),
    **flatten({"base": _PUBLISHED_STEP}),
    "base.lr": 0.06,
    **flatten({"incremental": _PUBLISHED_STEP}),
    "incremental.lr": 0.006,
    "inpaint.source": "ldm",
    "inpaint.ldm.pretrained": "stable-diffusion-v1-5/stable-diffusion-inpainting",
    "inpaint.ldm.steps": 50,
    "inpaint.ldm.vae.crop": None,
    "inpaint.ldm.vae.lr": 1e-5,
    "inpaint.ldm.vae.min_updates": 5000,
    "inpaint.ldm.unet.lr": 1e-5,
    "inpaint.ldm.unet.min_updates": 10_000,
    "inpaint.ddpm.channels": 128,
    "inpaint.ddpm.shrink": 2,
    "inpaint.ddpm.steps": 250,
    "inpaint.ddpm.unet.lr": 2e-4,
    "inpaint.ddpm.unet.min_updates": 50_000,
    "inpaint.score.network": "inception_v3.tv_in1k",
    **PUBLISHED_REBALANCING,
    "blend.samples": 1000,
    **flatten({"rebalance": _PUBLISHED_SCHEDULE}),
    "rebalance.lr": 0.006,
    "rebalance.epochs": 3,
}

PRESETS: dict[str, dict[str, Any]] = {
    "demo": DEMO,
    "foundation": FOUNDATION,
    "small": {},
    "paper": PAPER,
}
