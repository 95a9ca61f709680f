"""Tensor helpers for diffusion models, which read channels-first images with values in ±1."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from surg.data.store.frames import Pixels


def from_pixels(pixels: Tensor) -> Tensor:
    """Convert samples × height × width × RGB bytes to channels-first floats from -1 to 1."""
    return (pixels / 127.5 - 1).permute(0, 3, 1, 2)


def to_pixels(images: Tensor) -> Pixels:
    """Convert channels-first floats from -1 to 1 to samples × height × width × RGB bytes."""
    if not images.isfinite().all():  # as bytes, NaN would look like black tissue
        raise FloatingPointError("The generator's output is not a number.")
    scaled = (images.float() + 1) * 127.5
    pixels = scaled.round().clamp(0, 255).permute(0, 2, 3, 1).to(torch.uint8)
    return pixels.contiguous().cpu().numpy()


def downscaled_size(size: tuple[int, ...], factor: int) -> tuple[int, int]:
    """Return the height and width divided by `factor`, rounded up."""
    return math.ceil(size[0] / factor), math.ceil(size[1] / factor)


def pad_to_multiple(images: Tensor, multiple: int) -> Tensor:
    """Repeat the bottom and right edges until the height and width are multiples of `multiple`."""
    bottom = -images.shape[2] % multiple
    right = -images.shape[3] % multiple
    if not (bottom or right):
        return images
    return F.pad(images, (0, right, 0, bottom), mode="replicate")


def gaussian_noise(shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape, np.float32))


def random_flip(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    """Flip each of samples × height × width × RGB horizontally, with probability 0.5."""
    flipped = rng.random(len(pixels)) < 0.5
    return np.where(flipped[:, None, None, None], pixels[:, :, ::-1], pixels)
