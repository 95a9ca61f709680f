"""The VAE of latent diffusion, and the training that fits it to surgical frames."""

import math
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
from surg.models.deeplab import upsample
from surg.models.weights import read_metadata
from surg.rebalance.backgrounds.diffusion.networks import build, describe, rebuild
from surg.rebalance.backgrounds.diffusion.planes import (
    gaussian_noise,
    mirror_half,
    pad_to_multiple,
    to_pixels,
    to_planes,
)
from surg.rebalance.backgrounds.diffusion.pretrained import load_vae
from surg.rebalance.backgrounds.source import Files, Trained, Training
from surg.rebalance.base_frames import BaseFrames
from surg.settings import ExternalInput
from surg.training.device import exact_inference
from surg.training.learner import Batch, Learner, TrainingContext
from surg.training.loop import fit
from surg.training.schedule import Schedule

CALIBRATION_FRAMES = 32
FRAMES_SHOWN = 6
FIRST_LOG_VARIANCE = -8.0
COLOUR_GAIN = 2.0


class AutoencoderSchedule(Schedule):
    crop: int | None = Field(64, ge=16)
    """Train on random squares with this side, in pixels, instead of on whole frames."""
    kl_weight: float = Field(1e-6, ge=0)
    """Weight of the latents' divergence from a unit Gaussian, beside the L1 error."""


class Autoencoder(nn.Module):
    """Takes any size of frame. Its latents have the scale that the U-Net expects.

    With `shortcut`, the latents start from a thumbnail of the frame, and the networks learn what
    that misses. Without one, a VAE trained for a minute still draws in a single colour.
    """

    def __init__(self, vae: Any, *, shortcut: bool = False) -> None:
        super().__init__()
        self.vae: Any = vae.to(memory_format=torch.channels_last)
        self.shortcut = shortcut
        self.stride: int = 2 ** (len(vae.config.block_out_channels) - 1)
        self.planes: int = vae.config.latent_channels

    @classmethod
    def from_scratch(cls, width: int) -> Self:
        config = {
            "block_out_channels": (width // 4, width // 2, width),
            "down_block_types": ("DownEncoderBlock2D",) * 3,
            "up_block_types": ("UpDecoderBlock2D",) * 3,
            "norm_num_groups": 1,
            "mid_block_add_attention": False,
            "scaling_factor": 1.0,
        }
        vae = build({"class": "AutoencoderKL", "config": config})
        # At first the shortcut alone draws the frame, and no sampling noise drowns it.
        for layer in (vae.quant_conv, vae.decoder.conv_out):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.zeros_(layer.bias)
        nn.init.constant_(vae.quant_conv.bias[vae.config.latent_channels :], FIRST_LOG_VARIANCE)
        return cls(vae, shortcut=True)

    @classmethod
    def load(cls, path: Path, device: torch.device) -> Self:
        facts = read_metadata(path)
        coder = cls(rebuild(facts, load_file(path)), shortcut=facts["shortcut"])
        return coder.to(device).requires_grad_(False)

    def trained(self, curves: Curves, shown: Image.Image | None = None) -> Trained:
        facts = describe(self.vae) | {"shortcut": self.shortcut}
        return Trained(self.vae.state_dict(), facts, curves, shown)

    def latent_size(self, size: tuple[int, ...]) -> tuple[int, int]:
        return math.ceil(size[0] / self.stride), math.ceil(size[1] / self.stride)

    def posterior(self, planes: Tensor) -> tuple[Tensor, Tensor]:
        """Mean and log-variance, unscaled."""
        planes = pad_to_multiple(planes, self.stride)
        posterior = self.vae.encode(planes).latent_dist
        mean = posterior.mean.float()
        if self.shortcut:
            thumbnail = _to_opponent_colours(F.avg_pool2d(planes, self.stride))
            mean = torch.cat([mean[:, :3] + thumbnail, mean[:, 3:]], 1)
        return mean, posterior.logvar.float()

    def encode(self, planes: Tensor) -> Tensor:
        return self.posterior(planes)[0] * float(self.vae.config.scaling_factor)

    def decode(self, latents: Tensor, size: tuple[int, ...]) -> Tensor:
        latents = latents / self.vae.config.scaling_factor
        planes: Tensor = self.vae.decode(latents).sample.float()
        if self.shortcut:
            planes = planes + upsample(_from_opponent_colours(latents[:, :3]), planes.shape[2:])
        return planes[:, :, : size[0], : size[1]]


def _to_opponent_colours(planes: Tensor) -> Tensor:
    """Green and two differences, which tissue spreads about as widely as its brightness."""
    red, green, blue = planes.unbind(1)
    return torch.stack([green, COLOUR_GAIN * (red - green), COLOUR_GAIN * (blue - green)], 1)


def _from_opponent_colours(planes: Tensor) -> Tensor:
    green, redness, blueness = planes.unbind(1)
    return torch.stack([green + redness / COLOUR_GAIN, green, green + blueness / COLOUR_GAIN], 1)


class AutoencoderLearner(Learner):
    def __init__(
        self, coder: Autoencoder, scenes: BaseFrames, schedule: AutoencoderSchedule
    ) -> None:
        super().__init__()
        self.coder, self._frames, self._schedule = coder, scenes.frames, schedule
        self._rows = scenes.training_rows
        self.sample_count = len(self._rows)

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        height, width = self._frames.size
        high, wide = (min(side, self._schedule.crop or side) for side in (height, width))
        corners = rng.integers([height - high + 1, width - wide + 1], size=(len(indices), 2))
        images = mirror_half(self._frames.images(self._rows[indices]), rng)
        crops = [
            image[top : top + high, left : left + wide]
            for image, (top, left) in zip(images, corners, strict=True)
        ]
        shape = (len(indices), self.coder.planes, *self.coder.latent_size((high, wide)))
        return {"images": torch.from_numpy(np.stack(crops)), "noise": gaussian_noise(shape, rng)}

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        planes = to_planes(batch["images"])
        mean, log_variance = self.coder.posterior(planes)
        latents = mean + (log_variance / 2).exp() * batch["noise"]
        scaled = latents * self.coder.vae.config.scaling_factor
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).mean() / 2
        return {
            "reconstruction": (self.coder.decode(scaled, planes.shape[2:]) - planes).abs().mean(),
            "kl": self._schedule.kl_weight * divergence,
        }


class AutoencoderTraining(Training):
    name = "vae"
    version = 2
    reads_holes = False

    start: ExternalInput | int  # a pretrained pipeline's VAE, or the width of a new one
    schedule: AutoencoderSchedule

    def train(self, scenes: BaseFrames, earlier: Files, session: TrainingContext) -> Trained:
        if isinstance(self.start, ExternalInput):
            coder = Autoencoder(load_vae(self.start))
        else:
            coder = Autoencoder.from_scratch(self.start)
        curves = fit(AutoencoderLearner(coder, scenes, self.schedule), self.schedule, session)
        rows = scenes.rows(np.random.default_rng(session.seed))[:CALIBRATION_FRAMES]
        images = scenes.frames.images(rows)
        with exact_inference():
            batches = to_planes(torch.from_numpy(images).to(session.device)).split(FRAMES_SHOWN)
            latents = torch.cat([coder.encode(batch) for batch in batches])
            restored = to_pixels(coder.decode(latents[:FRAMES_SHOWN], scenes.frames.size))
        if not isinstance(self.start, ExternalInput):  # a pretrained U-Net expects its own scale
            coder.vae.register_to_config(scaling_factor=float(latents.square().mean().rsqrt()))
        return coder.trained(curves, sheet([images[:FRAMES_SHOWN], restored]))
