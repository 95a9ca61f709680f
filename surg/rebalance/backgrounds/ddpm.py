"""Generate backgrounds from noise, with a diffusion model trained on instrument-free patches."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field
from torch import Tensor

from surg.data.store.frames import Pixels, resize_image
from surg.errors import UserError
from surg.extras import require_extra
from surg.rebalance.backgrounds.crop import free_patch, free_windows
from surg.rebalance.backgrounds.diffusion.denoiser import Denoiser
from surg.rebalance.backgrounds.diffusion.planes import mirror_half, to_pixels, to_planes
from surg.rebalance.backgrounds.source import (
    BackgroundSource,
    Files,
    Paint,
    Painter,
    Trained,
    Training,
)
from surg.rebalance.base_frames import BaseFrames, Holes
from surg.training.device import autocast
from surg.training.learner import Batch, Learner, TrainingContext
from surg.training.loop import fit
from surg.training.schedule import Schedule

COLOUR_PLANES = 3


def _shrunk(size: tuple[int, ...], shrink: int) -> tuple[int, int]:
    return math.ceil(size[0] / shrink), math.ceil(size[1] / shrink)


class PatchLearner(Learner):
    def __init__(self, denoiser: Denoiser, scenes: BaseFrames, size: tuple[int, int]) -> None:
        super().__init__()
        self.denoiser, self._scenes, self._size = denoiser, scenes, size
        rows = scenes.training_rows
        self._rows = rows[[bool(free_windows(scenes.holes(row)[0])) for row in rows[:, None]]]
        self.sample_count = len(self._rows)
        if not self.sample_count:
            raise UserError(
                "No training frame of the base step has an instrument-free patch to learn from. "
                "Lower inpaint.margin, or choose another inpaint.source."
            )

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        scenes = zip(*self._scenes.read(self._rows[indices]), strict=True)
        patches = np.array([free_patch(image, holes, self._size, rng) for image, holes in scenes])
        images = torch.from_numpy(mirror_half(patches, rng))
        return {"images": images} | self.denoiser.draw(len(indices), self._size, rng)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return {"denoising": self.denoiser.errors(to_planes(batch["images"]), batch).mean()}


class PatchTraining(Training):
    name = "ddpm"

    channels: int
    shrink: int
    schedule: Schedule

    def train(self, scenes: BaseFrames, earlier: Files, session: TrainingContext) -> Trained:
        denoiser = Denoiser.from_scratch(COLOUR_PLANES, 0, self.channels, clip=True)
        learner = PatchLearner(denoiser, scenes, _shrunk(scenes.frames.size, self.shrink))
        return denoiser.trained(fit(learner, self.schedule, session))


class NoisePainter(Painter):
    needs_precision = True

    shrink: int
    steps: int

    def load(self, trained: Files, session: TrainingContext) -> Paint:
        denoiser = Denoiser.load(trained["ddpm"], session.device)

        def paint(images: Pixels, holes: Holes, rng: np.random.Generator) -> list[Pixels]:
            count, height, width = holes.shape  # all that it takes from the frames
            size = _shrunk((height, width), self.shrink)
            with autocast(session.device, session.precision):
                drawn = to_pixels(denoiser.sample(count, size, self.steps, rng))
            return [resize_image(Image.fromarray(one), (height, width)) for one in drawn]

        return paint


class PixelDiffusion(BackgroundSource):
    channels: int = Field(32, ge=4, le=512, multiple_of=4)
    """Width of the U-Net."""
    shrink: int = Field(4, ge=1, le=16)
    """The model draws at the frame's size divided by this, and its pictures are enlarged."""
    steps: int = Field(20, ge=1, le=1000)
    """Denoising steps for each background."""
    unet: Schedule = Schedule(lr=3e-3, batch_size=4, epochs=0, min_updates=1200)

    def check_installed(self) -> None:
        require_extra("backgrounds", "inpaint.source=ddpm", "diffusers")

    def trainings(self) -> list[Training]:
        return [PatchTraining(channels=self.channels, shrink=self.shrink, schedule=self.unet)]

    def painter(self) -> Painter:
        return NoisePainter(shrink=self.shrink, steps=self.steps)


SOURCE = PixelDiffusion
