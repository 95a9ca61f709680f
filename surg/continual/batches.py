"""Reads a step's training frames, chooses how often each is drawn, and augments a batch."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from surg.continual.protocol import Step
from surg.continual.schedule import StepSchedule
from surg.data.store.frames import Frames
from surg.models.network import FINE_STRIDE, Encoder
from surg.training import augment
from surg.training.learner import Batch
from surg.training.stored_features import FrozenEncoder, expect_rows

MAP_PREFIX = "map-"  # of a batch's stored features


class StepBatches:
    """A step's training frames, by index. With a frozen encoder, they come with their features."""

    def __init__(
        self, step: Step, frames: Frames, schedule: StepSchedule, encoder: Encoder
    ) -> None:
        self._step = step
        self._frames = frames
        self._schedule = schedule
        self._encoder = encoder
        self.rows = step.training_rows(frames)

    def sample_weights(self) -> NDArray[np.float64] | None:
        """Return each frame's probability of being drawn, or None for shuffled epochs."""
        present = self._frames.present[self.rows][:, self._step.new]  # frames × new classes
        present = present[:, present.any(0)]
        if self._schedule.sampling == "uniform" or not present.size:
            return None
        frame_counts = present.sum(0)
        if self._schedule.sampling == "balanced":
            class_weights = 1 / frame_counts
            weights = present @ class_weights
        else:  # a frame counts by its rarest class
            class_weights = frame_counts**-0.5
            weights = (present * class_weights).max(1)
        weights = np.maximum(weights, class_weights.min())  # for frames without any class
        return np.asarray(weights / weights.sum())

    def read(self, indices: NDArray[np.int64], device: torch.device) -> tuple[Tensor, Tensor]:
        """Return uint8 frames and their int64 labels on the device, without augmentation."""
        images, labels = self._read(indices)
        images = images.to(device)
        expect_rows(self._encoder, images, self.rows[indices])
        return images, labels.to(device).long()

    def sample(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        """Return frames with the random values that `augmented` applies to them on the device."""
        schedule = self._schedule
        count = len(indices)
        images, labels = self._read(indices)
        flipped = schedule.flip & (rng.random(count) < 0.5)
        batch = {"images": images, "labels": labels, "flipped": torch.from_numpy(flipped)}
        if schedule.warp:
            batch["warps"] = augment.sample_warps(count, self._frames.size, schedule.warp, rng)
        if schedule.colour:
            batch["colours"] = augment.sample_colour_changes(count, schedule.colour, rng)
        if isinstance(self._encoder, FrozenEncoder):
            batch |= named_maps(self._encoder.stored_maps(self.rows[indices]))
        return batch

    def augmented(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return a sampled batch's frames and labels. Stored features move with them."""
        images = batch["images"]
        labels = batch["labels"]
        maps = maps_in(batch)
        if self._schedule.flip:
            images, labels = augment.flip_frames(images, labels, batch["flipped"])
            maps = [augment.flip_map(stored, batch["flipped"]) for stored in maps]
        if self._schedule.warp:
            images, labels = augment.warp_frames(images, labels, batch["warps"])
            maps = [augment.warp_map(stored, batch["warps"]) for stored in maps]
        if self._schedule.colour:
            images = augment.change_colours(images, batch["colours"])
        if isinstance(self._encoder, FrozenEncoder):
            self._encoder.expect(images, maps)
        return images, labels

    def encode_changed_frames(self, images: Tensor, changed_images: Tensor) -> None:
        """Let a frozen encoder run on only those of a batch's frames that a method has changed."""
        encoder = self._encoder
        if not isinstance(encoder, FrozenEncoder) or changed_images is images:
            return
        if changed_images.shape != images.shape:
            return
        is_changed = (changed_images != images).flatten(1).any(1)
        maps = [feature_map.clone() for feature_map in encoder(images)]
        if is_changed.any():
            for feature_map, computed in zip(
                maps, encoder(changed_images[is_changed]), strict=True
            ):
                feature_map[is_changed] = computed
        encoder.expect(changed_images, maps)

    def _read(self, indices: NDArray[np.int64]) -> tuple[Tensor, Tensor]:
        rows = self.rows[indices]
        labels = self._step.training_labels(self._frames.masks(rows))
        return torch.from_numpy(self._frames.images(rows)), torch.from_numpy(labels)


def named_maps(maps: Sequence[Tensor]) -> Batch:
    """Return feature maps as a part of a batch."""
    return {f"{MAP_PREFIX}{index}": feature_map for index, feature_map in enumerate(maps)}


def maps_in(batch: Batch) -> list[Tensor]:
    return [tensor for name, tensor in batch.items() if name.startswith(MAP_PREFIX)]


def coarse_labels(labels: Tensor) -> Tensor:
    """Return the label at the centre of each cell of the decoder's fine map."""
    height, width = labels.shape[1:]
    size = (height // FINE_STRIDE, width // FINE_STRIDE)
    return F.interpolate(labels[:, None].byte(), size, mode="nearest-exact")[:, 0]
