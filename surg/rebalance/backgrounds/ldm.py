"""The `ldm` source: removes instruments by latent diffusion inpainting.

It trains a VAE on the frames, then a U-Net to fill holes in tissue, and then fills the holes that
the instruments leave.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from surg.data.store.frames import Pixels
from surg.extras import require_extra
from surg.rebalance.backgrounds.diffusion.autoencoder import (
    Autoencoder,
    AutoencoderSchedule,
    AutoencoderTraining,
)
from surg.rebalance.backgrounds.diffusion.denoiser import Denoiser
from surg.rebalance.backgrounds.diffusion.pretrained import load_denoiser, pipeline_source
from surg.rebalance.backgrounds.diffusion.tensors import from_pixels, pad_to_multiple, to_pixels
from surg.rebalance.backgrounds.source import (
    BackgroundSource,
    Files,
    Paint,
    Painter,
    Trained,
    Training,
)
from surg.rebalance.base_frames import BaseFrames, Holes, random_tissue_holes
from surg.settings import ExternalInput
from surg.training.device import autocast
from surg.training.learner import Batch, Learner, TrainingContext
from surg.training.loop import fit
from surg.training.reductions import masked_mean
from surg.training.schedule import Schedule


def inpainting_condition(autoencoder: Autoencoder, images: Tensor, holes: Tensor) -> Tensor:
    """Return the extra input of a Stable Diffusion inpainting U-Net, at the latents' size.

    Its channels are the mask, then the latents of the masked image.
    """
    stride = autoencoder.stride
    mask = holes[:, None].float()  # samples × 1 × height × width
    latent_mask = pad_to_multiple(mask, stride)[:, :, ::stride, ::stride]
    masked_images = (images * (1 - mask)).contiguous(memory_format=torch.channels_last)
    return torch.cat([latent_mask, autoencoder.encode(masked_images)], 1)


class HoleLearner(Learner):
    """Trains a denoiser to fill random holes in tissue, in a frozen autoencoder's latent space."""

    def __init__(
        self, autoencoder: Autoencoder, denoiser: Denoiser, base_frames: BaseFrames
    ) -> None:
        super().__init__()
        self.coder = autoencoder  # stored checkpoints have this name in their keys
        self.denoiser = denoiser
        self._base_frames = base_frames
        self._rows = base_frames.training_rows
        self.sample_count = len(self._rows)

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        images, instruments = self._base_frames.read(self._rows[indices])
        flipped = rng.random(len(indices)) < 0.5
        images[flipped] = images[flipped, :, ::-1]
        instruments[flipped] = instruments[flipped, :, ::-1]
        holes = np.stack([random_tissue_holes(mask, rng) for mask in instruments])
        latent_size = self.coder.latent_size(images.shape[1:3])
        return self.denoiser.random_noise_and_timesteps(len(indices), latent_size, rng) | {
            "images": torch.from_numpy(images),
            "instruments": torch.from_numpy(instruments),
            "holes": torch.from_numpy(holes),
        }

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        images = from_pixels(batch["images"])
        condition = inpainting_condition(self.coder, images, batch["holes"])
        latents = self.coder.encode(images)
        errors = self.denoiser.squared_errors(latents, batch, condition)
        # Leave the instruments out of the loss, so that the model does not learn to draw them.
        instruments = batch["instruments"][:, None].float()
        tissue = F.max_pool2d(instruments, self.coder.stride, ceil_mode=True) == 0
        return {"denoising": masked_mean(errors, tissue)}


class HoleTraining(Training):
    name = "unet"

    start: ExternalInput | int  # a pretrained pipeline's U-Net, or the width of a new one
    prompt: str
    schedule: Schedule

    def train(self, base_frames: BaseFrames, earlier: Files, context: TrainingContext) -> Trained:
        autoencoder = Autoencoder.load(earlier["vae"], context.device)
        if isinstance(self.start, ExternalInput):
            denoiser = load_denoiser(self.start, self.prompt)
        else:
            channels = autoencoder.latent_channels
            denoiser = Denoiser.from_scratch(
                channels, condition_channels=1 + channels, width=self.start, clip=False
            )
        learner = HoleLearner(autoencoder, denoiser, base_frames)
        curves = fit(learner, self.schedule, context)
        return denoiser.to_trained(curves)


class LatentPainter(Painter):
    """Fills the holes by sampling latents. The pixels outside the holes stay as they are."""

    needs_precision = True

    steps: int

    def load(self, trained: Files, context: TrainingContext) -> Paint:
        device = context.device
        autoencoder = Autoencoder.load(trained["vae"], device)
        denoiser = Denoiser.load(trained["unet"], device)

        def paint(images: Pixels, holes: Holes, rng: np.random.Generator) -> list[Pixels]:
            size = images.shape[1:3]
            latent_size = autoencoder.latent_size(size)
            inputs = from_pixels(torch.from_numpy(images).to(device))
            masks = torch.from_numpy(holes).to(device)
            with torch.no_grad(), autocast(device, context.precision):
                condition = inpainting_condition(autoencoder, inputs, masks)
                latents = denoiser.sample(len(images), latent_size, self.steps, rng, condition)
                painted = to_pixels(autoencoder.decode(latents, size))
            return list(np.where(holes[..., None], painted, images))

        return paint


class LatentDiffusion(BackgroundSource):
    pretrained: str | None = Field(None, min_length=1)
    """A Stable Diffusion inpainting pipeline to fine-tune: a hub name or a folder. If unset, a
    small model is trained from scratch."""
    prompt: str = ""
    """The text that a pretrained U-Net is given, in training and in sampling."""
    channels: int = Field(32, ge=8, le=512, multiple_of=4)
    """Width of the small model."""
    steps: int = Field(20, ge=1, le=1000)
    """Denoising steps for each background."""
    vae: AutoencoderSchedule = AutoencoderSchedule(lr=3e-3, epochs=0, min_updates=400)
    unet: Schedule = Schedule(lr=3e-3, batch_size=4, epochs=0, min_updates=1200)

    def check_installed(self) -> None:
        require_extra("backgrounds", "inpaint.source=ldm", "diffusers")

    def trainings(self) -> list[Training]:
        prompt = self.prompt if self.pretrained else ""  # the small model reads no text
        return [
            AutoencoderTraining(start=self._start("vae"), schedule=self.vae),
            HoleTraining(start=self._start("unet"), prompt=prompt, schedule=self.unet),
        ]

    def _start(self, training: str) -> ExternalInput | int:
        """Return what a training starts from: pretrained weights, or a new network's width."""
        return pipeline_source(self.pretrained, training) if self.pretrained else self.channels

    def painter(self) -> Painter:
        return LatentPainter(steps=self.steps)


SOURCE = LatentDiffusion
