"""Choosing what to paste where (SurgCSS, Algorithm 1)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from surg.models.deeplab import DeepLab, best_channels
from surg.progress import ReportProgress, ignore_progress
from surg.rebalance.compose import CHUNK, Composer, Composites, Placements
from surg.settings import Settings

# Placements with one paste each → the class id that a model sees in each paste.
Probe = Callable[[Placements], Tensor]

CENTRE_RANGE = 0.6  # of the half-frame: pasted instruments stay mostly in view


class BlendSettings(Settings):
    samples: int = Field(500, ge=1, le=100_000)
    """Size of the blended set. A larger set starts with the samples of a smaller one."""
    per_class: bool = False
    """Count `samples` for each class, instead of in all."""
    number: int = Field(1, ge=0, le=16)
    """The blend number N: cut-outs pasted after the first."""
    mode: Literal["class_aware", "random"] = "class_aware"
    """Later pastes show the class that the model takes the first for, or a random one."""
    rotation: float = Field(30.0, ge=0, le=180)
    """Layers turn by up to this many degrees."""
    scale: float = Field(1.3, ge=1, le=4)
    """Cut-outs shrink or grow by up to this factor; backgrounds only grow."""
    flip: bool = True
    """Mirror half of the layers."""
    shift: float | None = Field(None, ge=0, le=1)
    """How far a cut-out moves from where it lay, as a share of the frame; `null` is anywhere."""
    colour_match: float = Field(0.0, ge=0, le=1)
    """How far a cut-out takes on the lighting of its new background."""
    feather: bool = False
    """Soften the outline of each paste."""

    def effective(self, *, paste: bool) -> "BlendSettings":
        """Spelt one way, so that equal sets share a stage. Only `class_aware` needs a probe."""
        if not paste:
            kept = self.model_dump(include={"samples", "per_class", "rotation", "scale", "flip"})
            return BlendSettings(number=0, mode="random", **kept)
        return self if self.number else self.model_copy(update={"mode": "random"})


def majority_classes(model: DeepLab, channels: tuple[int, ...], composites: Composites) -> Tensor:
    output = model(composites.images)
    predicted = best_channels(output.coarse_logits, output.size).flatten(1).long()
    votes = torch.zeros(len(predicted), len(channels), device=predicted.device)
    votes.scatter_add_(1, predicted, composites.pastes.flatten(1).float())
    return torch.tensor(channels)[votes.argmax(1).cpu()]


@dataclass(frozen=True)
class _Layer:
    number: int  # of the background or cut-out
    warp: np.ndarray
    gain: np.ndarray = field(default_factory=lambda: np.ones(3))


class Blender:
    def __init__(self, composer: Composer, settings: BlendSettings, seed: int) -> None:
        self._composer, self._settings, self._seed = composer, settings, seed
        class_ids = composer.cutouts.class_ids.numpy()
        self._by_class = {int(kind): np.flatnonzero(class_ids == kind) for kind in set(class_ids)}
        self._classes = sorted(self._by_class)
        self._height, self._width = composer.backgrounds.pixels.shape[1:3]
        self._centres = [self._centre(cutout[..., 3]) for cutout in composer.cutouts.pixels]
        self._lighting = composer.backgrounds.pixels.numpy().mean((1, 2))
        self.sample_count = settings.samples * (len(self._classes) if settings.per_class else 1)
        weights = composer.backgrounds.weights
        self._weights = None if weights is None else weights.numpy()

    def place(
        self, probe: Probe | None, report: ReportProgress = ignore_progress, *, paste: bool = True
    ) -> Placements:
        """Whole chunks that cover `sample_count`. Without a probe, later classes are random."""
        count = math.ceil(self.sample_count / CHUNK)
        chunks = []
        for number in range(count):
            rngs = [np.random.default_rng([self._seed, number, at]) for at in range(CHUNK)]
            samples = [[self._background(rng)] for rng in rngs]
            if paste:
                self._add_pastes(number * CHUNK, samples, rngs, probe)
            chunks.append(self._placements(samples))
            report("blend", number + 1, count)
        return Placements.join(chunks)

    def _add_pastes(
        self,
        start: int,
        samples: list[list[_Layer]],
        rngs: list[np.random.Generator],
        probe: Probe | None,
    ) -> None:
        first_classes = [rng.choice(self._classes) for rng in rngs]
        if self._settings.per_class:
            first_classes = [
                self._classes[(start + at) % len(self._classes)] for at in range(CHUNK)
            ]
        for layers, kind, rng in zip(samples, first_classes, rngs, strict=True):
            layers.append(self._paste(kind, layers[0], rng))
        later_classes = [rng.choice(self._classes) for rng in rngs]
        if probe is not None:
            seen = probe(self._placements(samples)).tolist()
            later_classes = [kind or true for kind, true in zip(seen, first_classes, strict=True)]
        for layers, kind, rng in zip(samples, later_classes, rngs, strict=True):
            layers += [self._paste(kind, layers[0], rng) for _ in range(self._settings.number)]

    def _background(self, rng: np.random.Generator) -> _Layer:
        number = int(rng.choice(len(self._lighting), p=self._weights))
        linear = self._linear(self._settings.scale ** rng.random(), rng)
        return _Layer(number, np.column_stack([linear, [0, 0]]))

    def _paste(self, class_id: int, background: _Layer, rng: np.random.Generator) -> _Layer:
        settings, number = self._settings, int(rng.choice(self._by_class[class_id]))
        linear = self._linear(settings.scale ** rng.uniform(-1, 1), rng)
        centre, move = self._centres[number], rng.uniform(-1, 1, 2)
        if settings.shift is None:
            target = move * CENTRE_RANGE
        else:
            mirrored = np.sign(np.linalg.det(linear))
            target = centre * [mirrored, 1] + move * 2 * settings.shift
        # The 1 keeps a black frame from dividing by zero.
        here = 1 + self._lighting[background.number]
        there = 1 + self._composer.cutouts.lighting[number].numpy()
        gain = (here / there) ** settings.colour_match
        return _Layer(number, np.column_stack([linear, centre - linear @ target]), gain)

    def _linear(self, zoom: float, rng: np.random.Generator) -> np.ndarray:
        angle = math.radians(rng.uniform(-1, 1) * self._settings.rotation)
        cos, sin, aspect = math.cos(angle), math.sin(angle), self._width / self._height
        # Both axes span -1 to 1, so a true rotation must allow for the frame's shape.
        turn = np.array([[cos, -sin / aspect], [sin * aspect, cos]])
        mirrored = rng.random() < 0.5 and self._settings.flip
        return turn * [-1 if mirrored else 1, 1] / zoom

    def _centre(self, alpha: Tensor) -> np.ndarray:
        y, x = alpha.nonzero().double().mean(0).tolist()
        return np.array([(2 * x + 1) / self._width - 1, (2 * y + 1) / self._height - 1])

    def _placements(self, samples: list[list[_Layer]]) -> Placements:
        numbers = torch.tensor([[layer.number for layer in row] for row in samples])
        warps = torch.tensor(np.array([[layer.warp for layer in row] for row in samples])).float()
        gains = torch.tensor(np.array([[layer.gain for layer in row] for row in samples])).float()
        return Placements(
            background=numbers[:, 0],
            background_warp=warps[:, 0],
            cutout=numbers[:, 1:],
            cutout_warp=warps[:, 1:],
            cutout_gain=gains[:, 1:],
            feather=torch.full((len(samples),), self._settings.feather),
        )
