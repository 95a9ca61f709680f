"""A U-Net with its noise schedule: the loss that trains it, and the sampler that runs it."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from surg.engine.entry import Curves
from surg.models.weights import read_metadata
from surg.rebalance.backgrounds.diffusion.networks import build, describe, rebuild
from surg.rebalance.backgrounds.diffusion.planes import gaussian_noise, pad_to_multiple
from surg.rebalance.backgrounds.source import Trained
from surg.training.learner import Batch

PROMPT_KEY = "prompt"
PREDICTION_TYPES = ("epsilon", "v_prediction")
NORM_GROUPS = 4


def noise_schedule(**config: Any) -> Any:
    # Trailing steps start at pure noise, however few of them there are.
    config |= {"timestep_spacing": "trailing"}
    return build({"class": "DDPMScheduler", "config": config})


class Denoiser(nn.Module):
    prompt: Tensor | None  # the text encoder's output, for a U-Net with cross-attention

    def __init__(self, unet: Any, scheduler: Any, prompt: Tensor | None = None) -> None:
        super().__init__()
        self.unet: Any = unet
        self.scheduler = scheduler
        self.register_buffer("prompt", prompt)
        self.to(memory_format=torch.channels_last)

    @classmethod
    def from_scratch(cls, planes: int, guides: int, width: int, *, clip: bool) -> Self:
        """`guides` counts the planes that it is conditioned on. `clip` keeps samples in ±1."""
        config = {
            "in_channels": planes + guides,
            "out_channels": planes,
            "block_out_channels": (width, 2 * width, 2 * width),
            "down_block_types": ("DownBlock2D",) * 3,
            "up_block_types": ("UpBlock2D",) * 3,
            "layers_per_block": 1,
            "norm_num_groups": NORM_GROUPS,
            "add_attention": False,  # its cost grows with the square of the frame's area
        }
        # Near pure noise, an error in the predicted noise is a huge one in the picture. A briefly
        # trained network cannot afford that, so it predicts the velocity.
        scheduler = noise_schedule(
            beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction", clip_sample=clip
        )
        return cls(build({"class": "UNet2DModel", "config": config}), scheduler)

    @classmethod
    def load(cls, path: Path, device: torch.device) -> Self:
        facts, weights = read_metadata(path), load_file(path)
        prompt = weights.pop(PROMPT_KEY, None)
        return cls(rebuild(facts["unet"], weights), build(facts["scheduler"]), prompt).to(device)

    def trained(self, curves: Curves) -> Trained:
        weights = self.unet.state_dict()
        if self.prompt is not None:
            weights[PROMPT_KEY] = self.prompt
        facts = {"unet": describe(self.unet), "scheduler": describe(self.scheduler)}
        return Trained(weights, facts, curves)

    def forward(self, noisy: Tensor, times: Tensor, guide: Tensor | None) -> Tensor:
        planes = noisy if guide is None else torch.cat([noisy, guide], 1)
        planes = pad_to_multiple(planes, 2 ** (len(self.unet.config.block_out_channels) - 1))
        text = () if self.prompt is None else (self.prompt.expand(len(noisy), -1, -1),)
        laid_out = planes.contiguous(memory_format=torch.channels_last)
        output: Tensor = self.unet(laid_out, times, *text).sample
        return output[:, :, : noisy.shape[2], : noisy.shape[3]].float()

    def draw(self, count: int, size: tuple[int, int], rng: np.random.Generator) -> Batch:
        """The randomness of one update, with a row per sample."""
        times = rng.integers(self.scheduler.config.num_train_timesteps, size=count)
        noise = gaussian_noise((count, self.unet.config.out_channels, *size), rng)
        return {"times": torch.from_numpy(times), "noise": noise}

    def errors(self, clean: Tensor, batch: Batch, guide: Tensor | None = None) -> Tensor:
        """Squared errors, as samples × 1 × height × width. `batch` holds what `draw` gave."""
        noise, times = batch["noise"], batch["times"]
        target = noise
        if self.scheduler.config.prediction_type == "v_prediction":
            target = self.scheduler.get_velocity(clean, noise, times)
        predicted: Tensor = self(self.scheduler.add_noise(clean, noise, times), times, guide)
        return (predicted - target).square().mean(1, keepdim=True)

    @torch.no_grad()
    def sample(
        self,
        count: int,
        size: tuple[int, int],
        steps: int,
        rng: np.random.Generator,
        guide: Tensor | None = None,
    ) -> Tensor:
        """Ancestral sampling. The noise is drawn on the CPU, so every device gets the same."""
        device, generator = self.unet.device, torch.Generator()
        generator.manual_seed(int(rng.integers(2**63)))
        shape = (count, self.unet.config.out_channels, *size)
        current: Tensor = torch.randn(shape, generator=generator).to(device)
        self.scheduler.set_timesteps(min(steps, self.scheduler.config.num_train_timesteps))
        for time in self.scheduler.timesteps:
            predicted = self(current, time.to(device), guide)
            current = self.scheduler.step(predicted, time, current, generator).prev_sample
        return current
