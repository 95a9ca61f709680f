"""What is kept of past steps: instrument cut-outs, and scenes from which backgrounds are made."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from surg.continual.protocol import Step
from surg.data.frames import Frames, Pixels, Rows
from surg.errors import UserError
from surg.settings import Settings
from surg.training.weights import Weights


class CutoutSettings(Settings):
    per_class: int = Field(10, ge=1, le=1000)
    """Cut-outs kept of each class."""
    min_area: float = Field(0.002, ge=0, le=1)
    """The smallest usable cut-out, as a share of the frame."""


@dataclass(frozen=True)
class Cutouts:
    """Each lies where it lay in its frame, on a transparent canvas. Nothing else is kept."""

    pixels: Tensor  # cut-outs × height × width × RGBA, uint8
    class_ids: Tensor

    def tensors(self) -> Weights:
        return {"pixels": self.pixels, "class_ids": self.class_ids}

    @classmethod
    def from_tensors(cls, tensors: Weights) -> Self:
        return cls(tensors["pixels"], tensors["class_ids"])


def collect_cutouts(
    frames: Frames, steps: Sequence[Step], settings: CutoutSettings, seed: int
) -> Cutouts:
    """Each class gives cut-outs at the step that labels it, from training frames alone."""
    pixels, class_ids = [], []
    for step in steps:
        rows = step.training_rows(frames)
        for class_id in step.new:
            rng = np.random.default_rng([seed, class_id])
            candidates = across_videos(frames, rows[frames.present[rows, class_id]], rng)
            found = _cut_out(frames, candidates, class_id, settings)
            pixels += found
            class_ids += [class_id] * len(found)
    return Cutouts(torch.from_numpy(np.stack(pixels)), torch.tensor(class_ids))


def across_videos(frames: Frames, rows: Rows, rng: np.random.Generator) -> Rows:
    """The rows in a random order that visits every video before it returns to one."""
    shuffled = rng.permutation(rows)
    turn = np.zeros(len(shuffled), np.int64)
    for video in np.unique(frames.video[shuffled]):
        of_video = frames.video[shuffled] == video
        turn[of_video] = np.arange(of_video.sum())
    return shuffled[np.argsort(turn, kind="stable")]


def _cut_out(frames: Frames, rows: Rows, class_id: int, settings: CutoutSettings) -> list[Pixels]:
    found: list[Pixels] = []
    for row in rows[:, None]:
        mask = frames.masks(row)[0] == class_id
        if mask.mean() >= settings.min_area:
            opaque = np.full((*mask.shape, 1), 255, np.uint8)
            found.append(np.concatenate([frames.images(row)[0], opaque], 2) * mask[..., None])
        if len(found) == settings.per_class:
            break
    if not found:
        raise UserError(
            f"'{frames.classes[class_id]}' has no usable cut-out: it never covers "
            f"{settings.min_area:.2%} of a training frame. Lower memory.min_area."
        )
    return found
