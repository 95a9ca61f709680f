"""The VAE of latent diffusion, and the training that fits it to surgical frames."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field
from safetensors.torch import load_file
from torch import Tensor, nn

from surg.data.store.overlay import sheet
from surg.engine.entry import Curves
from surg.models.network import upsample
from surg.models.weights import read_metadata
from surg.rebalance.backgrounds.diffusion.pretrained import load_vae
from surg.rebalance.backgrounds.diffusion.specs import from_spec, from_spec_and_weights, to_spec
from surg.rebalance.backgrounds.diffusion.tensors import (
    downscaled_size,
    from_pixels,
    gaussian_noise,
    pad_to_multiple,
    random_flip,
    to_pixels,
)
from surg.rebalance.backgrounds.source import Files, Trained, Training
from surg.rebalance.base_frames import BaseFrames
from surg.settings import ExternalInput
from surg.training.device import float32_inference
from surg.training.learner import Batch, Learner, TrainingContext
from surg.training.loop import fit
from surg.training.schedule import Schedule

SCALING_FRAMES = 32  # how many frames the latents' scale is measured on
EXAMPLE_FRAMES = 6  # how many reconstructions MLflow shows
INITIAL_LOG_VARIANCE = -8.0
# On tissue, this gives the colour differences about the same spread as the brightness.
COLOUR_GAIN = 2.0


class AutoencoderSchedule(Schedule):
    crop: int | None = Field(64, ge=16)
    """Train on random square crops of this size, in pixels, instead of on whole frames."""
    kl_weight: float = Field(1e-6, ge=0)
    """Weight of the latents' KL divergence from a unit Gaussian, relative to the L1 error."""


class Autoencoder(nn.Module):
    """A VAE that takes images of any size, and scales its latents as the U-Net expects.

    With `shortcut`, a thumbnail of the image is added to the first three latent channels, so the
    networks learn only the residual. Without it, a VAE trained for a minute still outputs a single
    colour. Images and latents are samples × channels × height × width.
    """

    def __init__(self, vae: Any, *, shortcut: bool = False) -> None:
        super().__init__()
        self.vae: Any = vae.to(memory_format=torch.channels_last)
        self.shortcut = shortcut
        self.stride: int = 2 ** (len(vae.config.block_out_channels) - 1)
        self.latent_channels: int = vae.config.latent_channels

    @classmethod
    def from_scratch(cls, width: int) -> Self:
        """Build a small VAE with random weights and a shortcut."""
        config = {
            "block_out_channels": (width // 4, width // 2, width),
            "down_block_types": ("DownEncoderBlock2D",) * 3,
            "up_block_types": ("UpDecoderBlock2D",) * 3,
            "norm_num_groups": 1,
            "mid_block_add_attention": False,
            "scaling_factor": 1.0,
        }
        vae = from_spec({"class": "AutoencoderKL", "config": config})
        # Start with a tiny residual and little sampling noise, so that the shortcut dominates.
        for layer in (vae.quant_conv, vae.decoder.conv_out):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.zeros_(layer.bias)
        nn.init.constant_(vae.quant_conv.bias[vae.config.latent_channels :], INITIAL_LOG_VARIANCE)
        return cls(vae, shortcut=True)

    @classmethod
    def load(cls, path: Path, device: torch.device) -> Self:
        """Load a trained autoencoder, with its weights frozen."""
        metadata = read_metadata(path)
        vae = from_spec_and_weights(metadata, load_file(path))
        return cls(vae, shortcut=metadata["shortcut"]).to(device).requires_grad_(False)

    def to_trained(self, curves: Curves, examples: Image.Image | None = None) -> Trained:
        """Return the weights and metadata that `load` needs, as a training's result."""
        metadata = to_spec(self.vae) | {"shortcut": self.shortcut}
        return Trained(self.vae.state_dict(), metadata, curves, examples)

    def latent_size(self, size: tuple[int, ...]) -> tuple[int, int]:
        return downscaled_size(size, self.stride)

    def posterior(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and log-variance of the latents, before scaling."""
        images = pad_to_multiple(images, self.stride)
        posterior = self.vae.encode(images).latent_dist
        mean = posterior.mean.float()
        if self.shortcut:
            thumbnail = _to_opponent_colours(F.avg_pool2d(images, self.stride))
            mean = torch.cat([mean[:, :3] + thumbnail, mean[:, 3:]], 1)
        return mean, posterior.logvar.float()

    def encode(self, images: Tensor) -> Tensor:
        """Return the scaled latents: the posterior's mean, not a sample from it."""
        mean, _ = self.posterior(images)
        return mean * float(self.vae.config.scaling_factor)

    def decode(self, latents: Tensor, size: tuple[int, ...]) -> Tensor:
        """Decode scaled latents, and crop the padding to give images of `size` (height, width)."""
        latents = latents / self.vae.config.scaling_factor
        images: Tensor = self.vae.decode(latents).sample.float()
        if self.shortcut:
            thumbnail = _from_opponent_colours(latents[:, :3])
            images = images + upsample(thumbnail, images.shape[2:])
        return images[:, :, : size[0], : size[1]]


def _to_opponent_colours(images: Tensor) -> Tensor:
    """Convert RGB to green, and the amplified differences of red and blue from green."""
    red, green, blue = images.unbind(1)
    return torch.stack([green, COLOUR_GAIN * (red - green), COLOUR_GAIN * (blue - green)], 1)


def _from_opponent_colours(images: Tensor) -> Tensor:
    green, redness, blueness = images.unbind(1)
    return torch.stack([green + redness / COLOUR_GAIN, green, green + blueness / COLOUR_GAIN], 1)


class AutoencoderLearner(Learner):
    """Trains an autoencoder on random crops, with an L1 loss and a KL term."""

    def __init__(
        self, autoencoder: Autoencoder, base_frames: BaseFrames, schedule: AutoencoderSchedule
    ) -> None:
        super().__init__()
        self.coder = autoencoder  # stored checkpoints have this name in their keys
        self._frames = base_frames.frames
        self._schedule = schedule
        self._rows = base_frames.training_rows
        self.sample_count = len(self._rows)

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        height, width = self._frames.size
        crop_height = min(height, self._schedule.crop or height)
        crop_width = min(width, self._schedule.crop or width)
        positions = [height - crop_height + 1, width - crop_width + 1]
        corners = rng.integers(positions, size=(len(indices), 2))
        images = random_flip(self._frames.images(self._rows[indices]), rng)
        crops = [
            image[top : top + crop_height, left : left + crop_width]
            for image, (top, left) in zip(images, corners, strict=True)
        ]
        latent_size = self.coder.latent_size((crop_height, crop_width))
        noise = gaussian_noise((len(indices), self.coder.latent_channels, *latent_size), rng)
        return {"images": torch.from_numpy(np.stack(crops)), "noise": noise}

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        images = from_pixels(batch["images"])
        mean, log_variance = self.coder.posterior(images)
        latents = mean + (log_variance / 2).exp() * batch["noise"]
        scaled = latents * self.coder.vae.config.scaling_factor
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).mean() / 2
        reconstructed = self.coder.decode(scaled, images.shape[2:])
        return {
            "reconstruction": (reconstructed - images).abs().mean(),
            "kl": self._schedule.kl_weight * divergence,
        }


class AutoencoderTraining(Training):
    name = "vae"
    version = 2
    reads_holes = False

    start: ExternalInput | int  # a pretrained pipeline's VAE, or the width of a new one
    schedule: AutoencoderSchedule

    def train(self, base_frames: BaseFrames, earlier: Files, context: TrainingContext) -> Trained:
        if isinstance(self.start, ExternalInput):
            autoencoder = Autoencoder(load_vae(self.start))
        else:
            autoencoder = Autoencoder.from_scratch(self.start)
        learner = AutoencoderLearner(autoencoder, base_frames, self.schedule)
        curves = fit(learner, self.schedule, context)

        rows = base_frames.rows(np.random.default_rng(context.seed))[:SCALING_FRAMES]
        pixels = base_frames.frames.images(rows)
        with float32_inference():
            images = from_pixels(torch.from_numpy(pixels).to(context.device))
            batches = images.split(EXAMPLE_FRAMES)
            latents = torch.cat([autoencoder.encode(batch) for batch in batches])
            decoded = autoencoder.decode(latents[:EXAMPLE_FRAMES], base_frames.frames.size)
            reconstructed = to_pixels(decoded)
        # Scale a new VAE's latents to unit size. A pretrained U-Net expects its VAE's own scale.
        if not isinstance(self.start, ExternalInput):
            scale = float(latents.square().mean().rsqrt())
            autoencoder.vae.register_to_config(scaling_factor=scale)
        return autoencoder.to_trained(curves, sheet([pixels[:EXAMPLE_FRAMES], reconstructed]))
