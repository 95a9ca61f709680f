"""A diffusion U-Net and its noise scheduler, with the training loss and the sampling loop."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from surg.engine.entry import Curves
from surg.models.weights import read_metadata
from surg.rebalance.backgrounds.diffusion.specs import from_spec, from_spec_and_weights, to_spec
from surg.rebalance.backgrounds.diffusion.tensors import gaussian_noise, pad_to_multiple
from surg.rebalance.backgrounds.source import Trained
from surg.training.learner import Batch

PROMPT_KEY = "prompt"
PREDICTION_TYPES = ("epsilon", "v_prediction")
NORM_GROUPS = 4


def build_scheduler(**config: Any) -> Any:
    """Return a `DDPMScheduler` whose sampling starts at pure noise, with any number of steps."""
    config |= {"timestep_spacing": "trailing"}
    return from_spec({"class": "DDPMScheduler", "config": config})


class Denoiser(nn.Module):
    """A U-Net and its scheduler. It denoises images or latents, of any height and width.

    Tensors are samples × channels × height × width. A `condition` is appended to the channels.
    """

    prompt: Tensor | None  # the text encoder's output, for a U-Net with cross-attention

    def __init__(self, unet: Any, scheduler: Any, prompt: Tensor | None = None) -> None:
        super().__init__()
        self.unet: Any = unet
        self.scheduler = scheduler
        self.register_buffer("prompt", prompt)
        self.to(memory_format=torch.channels_last)

    @classmethod
    def from_scratch(
        cls, channels: int, *, condition_channels: int, width: int, clip: bool
    ) -> Self:
        """Build a small U-Net with random weights. `clip` keeps its samples within ±1."""
        config = {
            "in_channels": channels + condition_channels,
            "out_channels": channels,
            "block_out_channels": (width, 2 * width, 2 * width),
            "down_block_types": ("DownBlock2D",) * 3,
            "up_block_types": ("UpBlock2D",) * 3,
            "layers_per_block": 1,
            "norm_num_groups": NORM_GROUPS,
            "add_attention": False,  # its cost grows with the square of the frame's area
        }
        # Near pure noise, a small error in the predicted noise is a huge one in the image. A
        # briefly trained network makes such errors, so it predicts the velocity instead.
        scheduler = build_scheduler(
            beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction", clip_sample=clip
        )
        unet = from_spec({"class": "UNet2DModel", "config": config})
        return cls(unet, scheduler)

    @classmethod
    def load(cls, path: Path, device: torch.device) -> Self:
        metadata = read_metadata(path)
        weights = load_file(path)
        prompt = weights.pop(PROMPT_KEY, None)
        unet = from_spec_and_weights(metadata["unet"], weights)
        scheduler = from_spec(metadata["scheduler"])
        return cls(unet, scheduler, prompt).to(device)

    def to_trained(self, curves: Curves) -> Trained:
        """Return the weights and metadata that `load` needs, as a training's result."""
        weights = self.unet.state_dict()
        if self.prompt is not None:
            weights[PROMPT_KEY] = self.prompt
        metadata = {"unet": to_spec(self.unet), "scheduler": to_spec(self.scheduler)}
        return Trained(weights, metadata, curves)

    def forward(self, noisy: Tensor, timesteps: Tensor, condition: Tensor | None) -> Tensor:
        """Predict the noise or the velocity, whichever the scheduler expects."""
        count, _, height, width = noisy.shape
        inputs = noisy if condition is None else torch.cat([noisy, condition], 1)
        stride = 2 ** (len(self.unet.config.block_out_channels) - 1)
        inputs = pad_to_multiple(inputs, stride).contiguous(memory_format=torch.channels_last)
        text = () if self.prompt is None else (self.prompt.expand(count, -1, -1),)
        output: Tensor = self.unet(inputs, timesteps, *text).sample
        return output[:, :, :height, :width].float()

    def random_noise_and_timesteps(
        self, count: int, size: tuple[int, int], rng: np.random.Generator
    ) -> Batch:
        """Draw the random inputs of a training batch of `count` samples."""
        timesteps = rng.integers(self.scheduler.config.num_train_timesteps, size=count)
        noise = gaussian_noise((count, self.unet.config.out_channels, *size), rng)
        return {"timesteps": torch.from_numpy(timesteps), "noise": noise}

    def squared_errors(
        self, clean: Tensor, batch: Batch, condition: Tensor | None = None
    ) -> Tensor:
        """Return the denoising loss at each position, as samples × 1 × height × width.

        `batch` must include the result of `random_noise_and_timesteps`.
        """
        noise, timesteps = batch["noise"], batch["timesteps"]
        if self.scheduler.config.prediction_type == "v_prediction":
            target = self.scheduler.get_velocity(clean, noise, timesteps)
        else:
            target = noise
        noisy = self.scheduler.add_noise(clean, noise, timesteps)
        errors: Tensor = self(noisy, timesteps, condition) - target
        return errors.square().mean(1, keepdim=True)

    @torch.no_grad()
    def sample(
        self,
        count: int,
        size: tuple[int, int],
        steps: int,
        rng: np.random.Generator,
        condition: Tensor | None = None,
    ) -> Tensor:
        """Generate `count` samples by ancestral sampling."""
        device = self.unet.device
        generator = torch.Generator()  # on the CPU, so that every device gets the same noise
        generator.manual_seed(int(rng.integers(2**63)))
        shape = (count, self.unet.config.out_channels, *size)
        samples: Tensor = torch.randn(shape, generator=generator).to(device)
        self.scheduler.set_timesteps(min(steps, self.scheduler.config.num_train_timesteps))
        for timestep in self.scheduler.timesteps:
            predicted = self(samples, timestep.to(device), condition)
            samples = self.scheduler.step(predicted, timestep, samples, generator).prev_sample
        return samples
