"""The `ddpm` source: samples backgrounds from a DDPM trained on instrument-free patches."""

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field
from torch import Tensor

from surg.data.store.frames import Pixels, resize_image
from surg.errors import UserError
from surg.extras import require_extra
from surg.rebalance.backgrounds.crop import find_free_patches, random_free_patch
from surg.rebalance.backgrounds.diffusion.denoiser import Denoiser
from surg.rebalance.backgrounds.diffusion.tensors import (
    downscaled_size,
    from_pixels,
    random_flip,
    to_pixels,
)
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

RGB_CHANNELS = 3


class PatchLearner(Learner):
    """Trains a denoiser on instrument-free patches, resized to `size`."""

    def __init__(self, denoiser: Denoiser, base_frames: BaseFrames, size: tuple[int, int]) -> None:
        super().__init__()
        self.denoiser = denoiser
        self._base_frames = base_frames
        self._size = size
        rows = base_frames.training_rows
        has_patch = [bool(find_free_patches(base_frames.holes(row)[0])) for row in rows[:, None]]
        self._rows = rows[has_patch]
        self.sample_count = len(self._rows)
        if not self.sample_count:
            raise UserError(
                "No training frame of the base step has an instrument-free patch to learn from. "
                "Lower inpaint.margin, or choose another inpaint.source."
            )

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        images, holes = self._base_frames.read(self._rows[indices])
        patches = [
            random_free_patch(image, mask, self._size, rng)
            for image, mask in zip(images, holes, strict=True)
        ]
        flipped = random_flip(np.array(patches), rng)
        noise = self.denoiser.random_noise_and_timesteps(len(indices), self._size, rng)
        return {"images": torch.from_numpy(flipped)} | noise

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        errors = self.denoiser.squared_errors(from_pixels(batch["images"]), batch)
        return {"denoising": errors.mean()}


class PatchTraining(Training):
    name = "ddpm"

    channels: int
    shrink: int
    schedule: Schedule

    def train(self, base_frames: BaseFrames, earlier: Files, context: TrainingContext) -> Trained:
        denoiser = Denoiser.from_scratch(
            RGB_CHANNELS, condition_channels=0, width=self.channels, clip=True
        )
        size = downscaled_size(base_frames.frames.size, self.shrink)
        curves = fit(PatchLearner(denoiser, base_frames, size), self.schedule, context)
        return denoiser.to_trained(curves)


class NoisePainter(Painter):
    """Samples new images from noise. Only the number and size of the given frames matter."""

    needs_precision = True

    shrink: int
    steps: int

    def load(self, trained: Files, context: TrainingContext) -> Paint:
        denoiser = Denoiser.load(trained["ddpm"], context.device)

        def paint(images: Pixels, holes: Holes, rng: np.random.Generator) -> list[Pixels]:
            count, height, width = holes.shape
            size = downscaled_size((height, width), self.shrink)
            with autocast(context.device, context.precision):
                samples = to_pixels(denoiser.sample(count, size, self.steps, rng))
            return [resize_image(Image.fromarray(sample), (height, width)) for sample in samples]

        return paint


class PixelDiffusion(BackgroundSource):
    channels: int = Field(32, ge=4, le=512, multiple_of=4)
    """Width of the U-Net."""
    shrink: int = Field(4, ge=1, le=16)
    """The model works at the frame's size divided by this, and its samples are enlarged."""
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
