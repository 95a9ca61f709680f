"""Blending: chooses which cut-outs to paste where on which backgrounds (SurgCSS, Algorithm 1)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from surg.models.network import SegmentationModel, upsampled_argmax
from surg.progress import ReportProgress, ignore_progress
from surg.rebalance.compose import CHUNK_SIZE, Composer, Composites, Placements
from surg.settings import Settings

# Takes placements with one paste each, and returns the class id that a model predicts for each.
Probe = Callable[[Placements], Tensor]

# How far a cut-out's centre may lie from the frame's, where the edge is 1. It stays mostly in view.
MAX_CENTRE_OFFSET = 0.6


class BlendSettings(Settings):
    samples: int = Field(500, ge=1, le=100_000)
    """Size of the blended set. A larger set starts with the samples of a smaller one."""
    per_class: bool = False
    """Count `samples` for each class, instead of in total."""
    number: int = Field(1, ge=0, le=16)
    """The blend number N: how many cut-outs are pasted after the first."""
    mode: Literal["class_aware", "random"] = "class_aware"
    """The class of the later pastes: the one that the model predicts for the first, or any."""
    rotation: float = Field(30.0, ge=0, le=180)
    """The largest rotation of a cut-out or background, in degrees."""
    scale: float = Field(1.3, ge=1, le=4)
    """Cut-outs shrink or grow by up to this factor; backgrounds only grow."""
    flip: bool = True
    """Flip half of the cut-outs and backgrounds horizontally."""
    shift: float | None = Field(None, ge=0, le=1)
    """How far a cut-out may move from its position, as a share of the frame; `null` is anywhere."""
    colour_match: float = Field(0.0, ge=0, le=1)
    """How strongly a cut-out's colours are adjusted to the lighting of its new background."""
    feather: bool = False
    """Soften the outline of each paste."""

    def effective(self, *, paste: bool) -> "BlendSettings":
        """Reset the settings that have no effect, so that equal blended sets share a cache key.

        The mode stays `class_aware`, which needs a probe, only if there are later pastes.
        """
        if not paste:
            used = self.model_dump(include={"samples", "per_class", "rotation", "scale", "flip"})
            return BlendSettings(number=0, mode="random", **used)
        if not self.number:
            return self.model_copy(update={"mode": "random"})
        return self


def majority_classes(
    model: SegmentationModel, channels: tuple[int, ...], composites: Composites
) -> Tensor:
    """Return the class id that the model predicts most often within each sample's only paste."""
    output = model(composites.images)
    predicted = upsampled_argmax(output.coarse_logits, output.size)
    predicted = predicted.flatten(1).long()  # samples × pixels
    in_paste = composites.pastes.flatten(1).float()
    votes = torch.zeros(len(predicted), len(channels), device=predicted.device)
    votes.scatter_add_(1, predicted, in_paste)
    return torch.tensor(channels)[votes.argmax(1).cpu()]


@dataclass(frozen=True)
class _Layer:
    """A background or a pasted cut-out. A sample is a list of layers, background first."""

    index: int  # among the backgrounds, or among the cut-outs
    warp: np.ndarray  # 2 × 3
    gain: np.ndarray = field(default_factory=lambda: np.ones(3))  # RGB


class Blender:
    """Draws the random placements of a blended set. `Composer` renders them."""

    def __init__(self, composer: Composer, settings: BlendSettings, seed: int) -> None:
        self._settings = settings
        self._seed = seed

        backgrounds = composer.backgrounds
        self._height, self._width = backgrounds.pixels.shape[1:3]
        self._background_lighting = backgrounds.pixels.numpy().mean((1, 2))  # backgrounds × RGB
        weights = backgrounds.weights
        self._background_weights = None if weights is None else weights.numpy()

        cutouts = composer.cutouts
        class_ids = cutouts.class_ids.numpy()
        self._classes = np.unique(class_ids).tolist()
        self._cutouts_by_class = {
            class_id: np.flatnonzero(class_ids == class_id) for class_id in self._classes
        }
        self._cutout_centres = [
            self._centroid(cutouts.unpack([index])[0, ..., 3]) for index in range(len(class_ids))
        ]
        self._cutout_lighting = cutouts.lighting.numpy()

        self.sample_count = settings.samples * (len(self._classes) if settings.per_class else 1)

    def place(
        self, probe: Probe | None, report: ReportProgress = ignore_progress, *, paste: bool = True
    ) -> Placements:
        """Return `sample_count` placements, rounded up to full chunks.

        Without a probe, the later pastes have random classes.
        """
        chunk_count = math.ceil(self.sample_count / CHUNK_SIZE)
        chunks = []
        for chunk in range(chunk_count):
            rngs = [np.random.default_rng([self._seed, chunk, row]) for row in range(CHUNK_SIZE)]
            samples = [[self._random_background(rng)] for rng in rngs]
            if paste:
                self._add_pastes(chunk * CHUNK_SIZE, samples, rngs, probe)
            chunks.append(self._to_placements(samples))
            report("blend", chunk + 1, chunk_count)
        return Placements.concatenate(chunks)

    def _add_pastes(
        self,
        start: int,
        samples: list[list[_Layer]],
        rngs: list[np.random.Generator],
        probe: Probe | None,
    ) -> None:
        """Append the cut-outs to a chunk of samples, which begins at sample number `start`."""
        # Both random classes are drawn even if unused, so that no setting shifts the later draws.
        first_classes = [rng.choice(self._classes) for rng in rngs]
        if self._settings.per_class:
            class_count = len(self._classes)
            first_classes = [
                self._classes[(start + row) % class_count] for row in range(CHUNK_SIZE)
            ]
        for layers, class_id, rng in zip(samples, first_classes, rngs, strict=True):
            layers.append(self._random_paste(class_id, layers[0], rng))

        later_classes = [rng.choice(self._classes) for rng in rngs]
        if probe is not None:
            predictions = probe(self._to_placements(samples)).tolist()
            # Where the model predicts background (0), repeat the first paste's class.
            pairs = zip(predictions, first_classes, strict=True)
            later_classes = [predicted or true for predicted, true in pairs]
        for layers, class_id, rng in zip(samples, later_classes, rngs, strict=True):
            for _ in range(self._settings.number):
                layers.append(self._random_paste(class_id, layers[0], rng))

    def _random_background(self, rng: np.random.Generator) -> _Layer:
        index = int(rng.choice(len(self._background_lighting), p=self._background_weights))
        zoom = self._settings.scale ** rng.random()
        linear = self._random_linear_map(zoom, rng)
        return _Layer(index, np.column_stack([linear, [0, 0]]))

    def _random_paste(self, class_id: int, background: _Layer, rng: np.random.Generator) -> _Layer:
        settings = self._settings
        index = int(rng.choice(self._cutouts_by_class[class_id]))
        zoom = settings.scale ** rng.uniform(-1, 1)
        linear = self._random_linear_map(zoom, rng)

        centre = self._cutout_centres[index]
        offset = rng.uniform(-1, 1, 2)
        if settings.shift is None:
            new_centre = offset * MAX_CENTRE_OFFSET
        else:
            flip_sign = np.sign(np.linalg.det(linear))
            new_centre = centre * [flip_sign, 1] + offset * 2 * settings.shift
        translation = centre - linear @ new_centre

        # The 1 keeps a black frame from dividing by zero.
        new_lighting = 1 + self._background_lighting[background.index]
        old_lighting = 1 + self._cutout_lighting[index]
        gain = (new_lighting / old_lighting) ** settings.colour_match
        return _Layer(index, np.column_stack([linear, translation]), gain)

    def _random_linear_map(self, zoom: float, rng: np.random.Generator) -> np.ndarray:
        """Return the 2 × 2 part of a warp: a random rotation and flip, and the given zoom."""
        angle = math.radians(rng.uniform(-1, 1) * self._settings.rotation)
        cos, sin = math.cos(angle), math.sin(angle)
        # Both axes span -1 to 1, so a true rotation must allow for the aspect ratio.
        aspect = self._width / self._height
        rotation = np.array([[cos, -sin / aspect], [sin * aspect, cos]])
        flipped = rng.random() < 0.5 and self._settings.flip
        return rotation * [-1 if flipped else 1, 1] / zoom

    def _centroid(self, alpha: Tensor) -> np.ndarray:
        """Return the (x, y) centre of a mask, in `affine_grid`'s coordinates from -1 to 1."""
        y, x = alpha.nonzero().double().mean(0).tolist()
        return np.array([(2 * x + 1) / self._width - 1, (2 * y + 1) / self._height - 1])

    def _to_placements(self, samples: list[list[_Layer]]) -> Placements:
        def stack(attribute: str) -> Tensor:
            values = [[getattr(layer, attribute) for layer in layers] for layers in samples]
            return torch.tensor(np.array(values))

        indices = stack("index")  # samples × layers
        warps = stack("warp").float()  # samples × layers × 2 × 3
        gains = stack("gain").float()  # samples × layers × RGB
        return Placements(
            background=indices[:, 0],
            background_warp=warps[:, 0],
            cutout=indices[:, 1:],
            cutout_warp=warps[:, 1:],
            cutout_gain=gains[:, 1:],
            feather=torch.full((len(samples),), self._settings.feather),
        )
