"""Choosing what to paste where (SurgCSS, Algorithm 1)."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from surg.continual.deeplab import DeepLab, best_channels
from surg.progress import Report, ignore_progress
from surg.rebalance.compose import CHUNK, Composer, Placements
from surg.settings import Settings

# Placements with one paste each → the class id that a model sees in each paste.
Probe = Callable[[Placements], Tensor]

CENTRE_RANGE = 0.6  # of the half-frame: pasted instruments stay mostly in view


class BlendSettings(Settings):
    samples: int = Field(500, ge=1, le=100_000)
    """Size of the blended set. A larger set starts with the samples of a smaller one."""
    number: int = Field(1, ge=0, le=16)
    """The blend number N: cut-outs pasted after the first."""
    mode: Literal["class_aware", "random"] = "class_aware"
    """Later pastes show the class that the model takes the first for, or a random one."""
    rotation: float = Field(30.0, ge=0, le=180)
    """Layers turn by up to this many degrees."""
    scale: float = Field(1.3, ge=1, le=4)
    """Cut-outs shrink or grow by up to this factor; backgrounds only grow."""


def majority_classes(
    model: DeepLab, channels: tuple[int, ...], composer: Composer, placements: Placements
) -> Tensor:
    composites = composer.render(placements)
    output = model(composites.images)
    predicted = best_channels(output.coarse_logits, output.size).flatten(1).long()
    votes = torch.zeros(len(placements), len(channels), device=predicted.device)
    votes.scatter_add_(1, predicted, composites.pastes.flatten(1).float())
    return torch.tensor(channels)[votes.argmax(1).cpu()]


class Blender:
    def __init__(self, composer: Composer, settings: BlendSettings, seed: int) -> None:
        self._composer, self._settings, self._seed = composer, settings, seed
        class_ids = composer.cutouts.class_ids.numpy()
        self._by_class = {int(kind): np.flatnonzero(class_ids == kind) for kind in set(class_ids)}
        self._classes = sorted(self._by_class)
        self._height, self._width = composer.backgrounds.shape[1:3]
        self._centres = [self._centre(cutout[..., 3]) for cutout in composer.cutouts.pixels]

    def place(self, probe: Probe | None, report: Report = ignore_progress) -> Placements:
        """Whole chunks that cover `samples`. Without a probe, later classes are random."""
        count = math.ceil(self._settings.samples / CHUNK)
        chunks = []
        for number in range(count):
            chunks.append(self._place_chunk(number, probe))
            report("blend", number + 1, count)
        return Placements.join(chunks)

    def _place_chunk(self, number: int, probe: Probe | None) -> Placements:
        rngs = [np.random.default_rng([self._seed, number, at]) for at in range(CHUNK)]
        backgrounds = [rng.integers(len(self._composer.backgrounds)) for rng in rngs]
        background_warps = [self._background_warp(rng) for rng in rngs]
        first_classes = [rng.choice(self._classes) for rng in rngs]
        pastes = [[self._paste(kind, rng)] for kind, rng in zip(first_classes, rngs, strict=True)]

        def so_far() -> Placements:
            return Placements(
                torch.tensor(backgrounds),
                torch.tensor(np.array(background_warps), dtype=torch.float32),
                torch.tensor([[cutout for cutout, _ in row] for row in pastes]),
                torch.tensor(np.array([[warp for _, warp in row] for row in pastes])).float(),
            )

        later_classes = [rng.choice(self._classes) for rng in rngs]
        if probe is not None:
            seen = probe(so_far()).tolist()
            later_classes = [kind or true for kind, true in zip(seen, first_classes, strict=True)]
        for row, kind, rng in zip(pastes, later_classes, rngs, strict=True):
            row += [self._paste(kind, rng) for _ in range(self._settings.number)]
        return so_far()

    def _paste(self, class_id: int, rng: np.random.Generator) -> tuple[int, np.ndarray]:
        cutout = int(rng.choice(self._by_class[class_id]))
        linear = self._linear(self._settings.scale ** rng.uniform(-1, 1), rng)
        target = rng.uniform(-CENTRE_RANGE, CENTRE_RANGE, 2)
        return cutout, np.column_stack([linear, self._centres[cutout] - linear @ target])

    def _background_warp(self, rng: np.random.Generator) -> np.ndarray:
        return np.column_stack([self._linear(self._settings.scale ** rng.random(), rng), [0, 0]])

    def _linear(self, zoom: float, rng: np.random.Generator) -> np.ndarray:
        angle = math.radians(rng.uniform(-1, 1) * self._settings.rotation)
        cos, sin, aspect = math.cos(angle), math.sin(angle), self._width / self._height
        # Both axes span -1 to 1, so a true rotation must allow for the frame's shape.
        turn = np.array([[cos, -sin / aspect], [sin * aspect, cos]])
        return turn * [rng.choice([-1, 1]), 1] / zoom

    def _centre(self, alpha: Tensor) -> np.ndarray:
        y, x = alpha.nonzero().double().mean(0).tolist()
        return np.array([(2 * x + 1) / self._width - 1, (2 * y + 1) / self._height - 1])
