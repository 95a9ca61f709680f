"""A dataset of coloured bars, and a recipe small enough to learn it in seconds."""

import numpy as np
from PIL import Image

from surg.data.readers.pictures import encode
from surg.data.store.catalog import LabelledFrame, write_dataset
from surg.pipeline.loading import build_recipe, resolve_recipe

COLOURS = {
    "hook": (40, 220, 40),
    "grasper": (40, 60, 240),
    "Odd_Tool": (240, 240, 60),  # no built-in description
    "HOOK": (40, 220, 40),
    "stapler": (250, 250, 250),
}
TINY = {
    "data.size": [32, 64],
    "model.swin_width": 8,
    "model.width": 16,
    "train.batch_size": 2,
    "train.max_updates": 2,
}


def make_bars(name="bars", classes=("hook", "grasper", "Odd_Tool"), held_out=8, trained=48):
    """Frames of twice the tiny model's size, with no, one or two bars."""
    rng = np.random.default_rng(0)

    def frame(split, number):
        image = rng.integers([120, 30, 30], [180, 70, 70], (64, 128, 3), dtype=np.uint8)
        mask = np.zeros(image.shape[:2], np.uint8)
        kinds = rng.permutation(len(classes))[: [2, 2, 1, 2, 0, 2, 1, 2][number % 8]]
        for side, kind in zip(rng.permutation(2), kinds, strict=False):
            top, left = rng.integers(2, 30), 64 * side + rng.integers(2, 14)
            image[top : top + 32, left : left + 48] = COLOURS[classes[kind]]
            mask[top : top + 32, left : left + 48] = kind + 1
        return LabelledFrame(
            name=f"{split}{number}",
            video=f"{split}{number % 2}",
            source=name,
            split=split,
            image=encode(Image.fromarray(image), "PNG"),
            mask=encode(Image.fromarray(mask), "PNG"),
        )

    counts = {"train": trained, "val": held_out, "test": 4}
    frames = [frame(split, number) for split, count in counts.items() for number in range(count)]
    return write_dataset(name, ["background", *classes], frames)


def recipe_with(values=None, preset="demo"):
    overrides = (TINY if preset == "demo" else {}) | (values or {})
    return build_recipe(
        *resolve_recipe("rosis", preset=preset, default_preset=preset, overrides=overrides)
    )
