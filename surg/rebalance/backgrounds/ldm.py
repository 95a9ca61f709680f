"""Latent diffusion inpainting: fit the VAE, teach the U-Net to fill tissue, remove instruments."""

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
from surg.rebalance.backgrounds.diffusion.planes import pad_to_multiple, to_pixels, to_planes
from surg.rebalance.backgrounds.diffusion.pretrained import load_denoiser, pipeline_source
from surg.rebalance.backgrounds.source import (
    BackgroundSource,
    Files,
    Paint,
    Painter,
    Trained,
    Training,
)
from surg.rebalance.base_frames import BaseFrames, Holes, tissue_holes
from surg.settings import ExternalInput
from surg.training.device import autocast
from surg.training.learner import Batch, Learner, TrainingContext
from surg.training.loop import fit
from surg.training.reductions import masked_mean
from surg.training.schedule import Schedule


def guide_for(coder: Autoencoder, planes: Tensor, holes: Tensor) -> Tensor:
    """What a Stable Diffusion inpainting U-Net is told: the mask, then the masked frame."""
    mask = holes[:, None].float()
    coarse_mask = pad_to_multiple(mask, coder.stride)[:, :, :: coder.stride, :: coder.stride]
    masked = (planes * (1 - mask)).contiguous(memory_format=torch.channels_last)
    return torch.cat([coarse_mask, coder.encode(masked)], 1)


class HoleLearner(Learner):
    def __init__(self, coder: Autoencoder, denoiser: Denoiser, scenes: BaseFrames) -> None:
        super().__init__()
        self.coder, self.denoiser, self._scenes = coder, denoiser, scenes
        self._rows = scenes.training_rows
        self.sample_count = len(self._rows)

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        images, instruments = self._scenes.read(self._rows[indices])
        mirrored = rng.random(len(indices)) < 0.5
        for maps in (images, instruments):
            maps[mirrored] = maps[mirrored, :, ::-1]
        holes = np.stack([tissue_holes(covered, rng) for covered in instruments])
        arrays = {"images": images, "instruments": instruments, "holes": holes}
        drawn = self.denoiser.draw(len(indices), self.coder.latent_size(images.shape[1:3]), rng)
        return drawn | {name: torch.from_numpy(array) for name, array in arrays.items()}

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        planes = to_planes(batch["images"])
        guide = guide_for(self.coder, planes, batch["holes"])
        errors = self.denoiser.errors(self.coder.encode(planes), batch, guide)
        # Instruments are left out, so that nothing rewards drawing one.
        instruments = batch["instruments"][:, None].float()
        tissue = F.max_pool2d(instruments, self.coder.stride, ceil_mode=True) == 0
        return {"denoising": masked_mean(errors, tissue)}


class HoleTraining(Training):
    name = "unet"

    start: ExternalInput | int  # a pretrained pipeline's U-Net, or the width of a new one
    prompt: str
    schedule: Schedule

    def train(self, scenes: BaseFrames, earlier: Files, session: TrainingContext) -> Trained:
        coder = Autoencoder.load(earlier["vae"], session.device)
        if isinstance(self.start, ExternalInput):
            denoiser = load_denoiser(self.start, self.prompt)
        else:
            denoiser = Denoiser.from_scratch(coder.planes, 1 + coder.planes, self.start, clip=False)
        return denoiser.trained(fit(HoleLearner(coder, denoiser, scenes), self.schedule, session))


class LatentPainter(Painter):
    needs_precision = True

    steps: int

    def load(self, trained: Files, session: TrainingContext) -> Paint:
        device = session.device
        coder = Autoencoder.load(trained["vae"], device)
        denoiser = Denoiser.load(trained["unet"], device)

        def paint(images: Pixels, holes: Holes, rng: np.random.Generator) -> list[Pixels]:
            size = images.shape[1:3]
            planes = to_planes(torch.from_numpy(images).to(device))
            with torch.no_grad(), autocast(device, session.precision):
                guide = guide_for(coder, planes, torch.from_numpy(holes).to(device))
                latent_size = coder.latent_size(size)
                latents = denoiser.sample(len(images), latent_size, self.steps, rng, guide)
                painted = to_pixels(coder.decode(latents, size))
            return list(np.where(holes[..., None], painted, images))

        return paint


class LatentDiffusion(BackgroundSource):
    pretrained: str | None = Field(None, min_length=1)
    """A Stable Diffusion inpainting pipeline: hub name or folder. Unset, a small model is new."""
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
        vae, unet = (
            pipeline_source(self.pretrained, training) if self.pretrained else self.channels
            for training in ("vae", "unet")
        )
        prompt = self.prompt if self.pretrained else ""
        return [
            AutoencoderTraining(start=vae, schedule=self.vae),
            HoleTraining(start=unet, prompt=prompt, schedule=self.unet),
        ]

    def painter(self) -> Painter:
        return LatentPainter(steps=self.steps)


SOURCE = LatentDiffusion
