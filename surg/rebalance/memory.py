"""What is kept of past steps: instrument cut-outs, and how common each class was."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from surg.continual.protocol import Step
from surg.data.store.frames import Frames, Pixels, Rows
from surg.errors import UserError
from surg.models.weights import Weights
from surg.settings import Settings

OPAQUE = 255
CANDIDATES_PER_CHOICE = 8
THUMBNAIL = (8, 8)


class CutoutSettings(Settings):
    per_class: int = Field(10, ge=1, le=1000)
    """The most cut-outs kept of each class."""
    min_area: float = Field(0.002, ge=0, le=1)
    """The smallest usable cut-out, as a share of the frame."""
    choice: Literal["random", "diverse"] = "random"
    """At random, spread over the videos; or those that best cover the class's looks and places."""


@dataclass(frozen=True)
class Cutouts:
    """Each lies where it lay in its frame, on a transparent canvas."""

    pixels: Tensor  # cut-outs × height × width × RGBA, uint8
    class_ids: Tensor
    lighting: Tensor  # cut-outs × RGB: the mean colour of the frame that each came from

    def tensors(self) -> Weights:
        """A bit per pixel of the canvas, and the colours of the covered pixels alone."""
        covered = self.pixels[..., 3] > 0
        return {
            "masks": torch.from_numpy(np.packbits(covered.numpy(), axis=2)),
            "width": torch.tensor(covered.shape[2]),
            "colours": self.pixels[covered][:, :3],
            "class_ids": self.class_ids,
            "lighting": self.lighting,
        }

    @classmethod
    def from_tensors(cls, tensors: Weights) -> Self:
        bits = np.unpackbits(tensors["masks"].numpy(), axis=2, count=int(tensors["width"]))
        covered = torch.from_numpy(bits).bool()
        pixels = torch.zeros(*covered.shape, 4, dtype=torch.uint8)
        pixels[covered] = F.pad(tensors["colours"], (0, 1), value=OPAQUE)
        return cls(pixels, tensors["class_ids"], tensors["lighting"])


def collect_cutouts(
    frames: Frames, steps: Sequence[Step], settings: CutoutSettings, seed: int
) -> Cutouts:
    """Each class gives cut-outs at the step that labels it, from training frames alone."""
    pixels, class_ids, lighting = [], [], []
    for class_id, rows in rows_by_class(frames, steps, seed).items():
        for row in _choose(frames, rows, class_id, settings):
            pixels.append(_cut_out(frames, row, class_id))
            class_ids.append(class_id)
            lighting.append(frames.images(row)[0].mean((0, 1), dtype=np.float32))
    return Cutouts(
        torch.from_numpy(np.stack(pixels)),
        torch.tensor(class_ids),
        torch.from_numpy(np.stack(lighting)),
    )


def class_shares(frames: Frames, steps: Sequence[Step]) -> list[float]:
    """By channel: its share of the training pixels so far, counted at the step that labels it."""
    counts = np.zeros(len(steps[-1].channels))
    for step in steps:
        for row in step.training_rows(frames)[:, None]:
            labels = step.training_labels(frames.masks(row))
            counts += np.bincount(labels.ravel(), minlength=len(counts))[: len(counts)]
    seen = np.unique(np.concatenate([step.training_rows(frames) for step in steps]))
    total = len(seen) * frames.size[0] * frames.size[1]
    counts[0] = total - counts[1:].sum()
    return [float(count / total) for count in counts]


def rows_by_class(frames: Frames, steps: Sequence[Step], seed: int) -> dict[int, Rows]:
    """Class id → the training frames that show it, in the order in which memory takes them."""
    return {
        class_id: across_videos(
            frames, rows[frames.present[rows, class_id]], np.random.default_rng([seed, class_id])
        )
        for step in steps
        for rows in [step.training_rows(frames)]
        for class_id in step.new
    }


def across_videos(frames: Frames, rows: Rows, rng: np.random.Generator) -> Rows:
    """The rows in a random order that visits every video before it returns to one."""
    shuffled = rng.permutation(rows)
    turn = np.zeros(len(shuffled), np.int64)
    for video in np.unique(frames.video[shuffled]):
        of_video = frames.video[shuffled] == video
        turn[of_video] = np.arange(of_video.sum())
    return shuffled[np.argsort(turn, kind="stable")]


def most_representative(descriptors: Tensor, count: int) -> list[int]:
    """Greedily the rows that leave every row nearest to a chosen one.

    Choosing rows that lie far apart instead would collect the mislabelled ones.
    """
    distances = torch.cdist(descriptors, descriptors)
    nearest = distances.max().expand(len(descriptors))
    chosen: list[int] = []
    for _ in range(min(count, len(descriptors))):
        remaining = torch.minimum(distances, nearest).sum(1)
        remaining[chosen] = torch.inf
        chosen.append(int(remaining.argmin()))
        nearest = torch.minimum(nearest, distances[chosen[-1]])
    return chosen


def _choose(frames: Frames, rows: Rows, class_id: int, settings: CutoutSettings) -> list[Rows]:
    usable: Iterator[Rows] = (
        row for row in rows[:, None] if (frames.masks(row) == class_id).mean() >= settings.min_area
    )
    diverse = settings.choice == "diverse"
    found = list(islice(usable, settings.per_class * (CANDIDATES_PER_CHOICE if diverse else 1)))
    if not found:
        raise UserError(
            f"'{frames.classes[class_id]}' has no usable cut-out: it never covers "
            f"{settings.min_area:.2%} of a training frame. Lower memory.min_area."
        )
    if not diverse:
        return found
    descriptors = torch.stack([_describe(_cut_out(frames, row, class_id)) for row in found])
    return [found[at] for at in most_representative(descriptors, settings.per_class)]


def _cut_out(frames: Frames, row: Rows, class_id: int) -> Pixels:
    mask = frames.masks(row)[0, ..., None] == class_id
    cutout: Pixels = np.concatenate(
        [frames.images(row)[0], np.full_like(mask, OPAQUE, np.uint8)], 2
    )
    return cutout * mask


def _describe(cutout: Pixels) -> Tensor:
    """A thumbnail, which holds place, outline and colour."""
    planes = torch.from_numpy(cutout).permute(2, 0, 1).float()
    return F.adaptive_avg_pool2d(planes, THUMBNAIL).flatten()
