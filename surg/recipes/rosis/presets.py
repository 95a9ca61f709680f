"""The presets of the RoSIS recipe. `small` changes none of its defaults."""

from typing import Any

DEMO: dict[str, Any] = {
    "data.size": (64, 128),
    "model.weights": "random",
    "model.swin_width": 16,
    "model.swin_depths": (1, 1, 1, 1),
    "model.window": 4,
    "model.drop_path": 0.0,
    "model.bert": "random",
    "model.clip": "random",
    "model.width": 32,
    "model.layers": 1,
    "train.lr": 1e-3,
    "train.encoder_lr_scale": 1.0,
    "train.text_lr_scale": 0.1,
    "train.batch_size": 6,
    "train.min_updates": 1600,  # with 900, it finds instruments but often confuses them
    "train.crop": 1.0,
}

PAPER: dict[str, Any] = {
    "data.size": (480, 480),
    "model.swin": "swin_base_patch4_window12_384.ms_in22k",
    "model.window": 12,
    "model.norm": "layer",
    "model.drop_path": 0.3,
    "model.bert": "google-bert/bert-base-uncased",
    "model.width": 256,
    "model.layers": 6,
    "train.lr": 3e-5,
    "train.encoder_lr_scale": 1.0,
    "train.text_lr_scale": 1.0,
    "train.decay": "steps",
    "train.milestones": (0.6, 0.8),
    "train.epochs": 50,
    "train.min_updates": 1,
    "train.batch_size": 16,  # frames, each with a positive and a negative prompt
    "train.clip_norm": None,
    "train.mask_weight": 1.0,
    "train.balance": 1.0,
    "train.flip": False,
    "train.crop": 1.0,
    "train.empty_frames": False,
}

PAPER_LAVT = PAPER | {
    "model.family": "lavt",
    "model.width": 512,
    "train.lr": 5e-5,
    "train.decay": "poly",
    "train.epochs": 40,
    "train.batch_size": 32,
}

PAPER_TPSIS = PAPER | {
    "data.size": (448, 448),
    "model.family": "tpsis",
    "model.width": 512,
    "model.layers": 3,
    "train.lr": 1e-4,
    "train.weight_decay": 0.0,
    "train.milestones": (0.7,),
}

PRESETS: dict[str, dict[str, Any]] = {
    "demo": DEMO,
    "small": {},
    # Without negatives a frame gets one prompt, so twice the frames give as many pairs.
    "small-lavt": {"model.family": "lavt", "train.batch_size": 8},
    "paper": PAPER,
    "paper-lavt": PAPER_LAVT,
    "paper-refsegformer": PAPER | {"model.family": "refsegformer"},
    "paper-tpsis": PAPER_TPSIS,
}
