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
BARS_PER_FRAME = (2, 2, 1, 2, 0, 2, 1, 2)
TINY = {
    "data.size": [32, 64],
    "model.swin_width": 8,
    "model.width": 16,
    "train.batch_size": 2,
    "train.max_updates": 2,
}


def make_bars(name="bars", classes=("hook", "grasper", "Odd_Tool"), val_frames=8, train_frames=48):
    """Write a dataset whose frames have up to two bars, at twice the tiny model's size."""
    rng = np.random.default_rng(0)

    def frame(split, number):
        image = rng.integers([120, 30, 30], [180, 70, 70], (64, 128, 3), dtype=np.uint8)
        mask = np.zeros(image.shape[:2], np.uint8)
        bar_count = BARS_PER_FRAME[number % len(BARS_PER_FRAME)]
        class_indices = rng.permutation(len(classes))[:bar_count]
        for side, index in zip(rng.permutation(2), class_indices, strict=False):
            top, left = rng.integers(2, 30), 64 * side + rng.integers(2, 14)
            image[top : top + 32, left : left + 48] = COLOURS[classes[index]]
            mask[top : top + 32, left : left + 48] = index + 1
        return LabelledFrame(
            name=f"{split}{number}",
            video=f"{split}{number % 2}",
            source=name,
            split=split,
            image=encode(Image.fromarray(image), "PNG"),
            mask=encode(Image.fromarray(mask), "PNG"),
        )

    counts = {"train": train_frames, "val": val_frames, "test": 4}
    frames = [frame(split, number) for split, count in counts.items() for number in range(count)]
    return write_dataset(name, ["background", *classes], frames)


def recipe_with(values=None, preset="demo"):
    """Return a RoSIS recipe with some values changed. The demo preset is made tiny."""
    overrides = (TINY if preset == "demo" else {}) | (values or {})
    return build_recipe(
        *resolve_recipe("rosis", preset=preset, default_preset=preset, overrides=overrides)
    )
