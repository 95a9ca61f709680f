"""Between stored pixels and the planes, from -1 to 1, that diffusion models read."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from surg.data.store.frames import Pixels


def to_planes(images: Tensor) -> Tensor:
    return (images / 127.5 - 1).permute(0, 3, 1, 2)


def to_pixels(planes: Tensor) -> Pixels:
    if not planes.isfinite().all():  # as bytes, NaN would pass for black tissue
        raise FloatingPointError("The generator's output is not a number.")
    levels = ((planes.float() + 1) * 127.5).round().clamp(0, 255)
    return levels.permute(0, 2, 3, 1).to(torch.uint8).contiguous().cpu().numpy()


def pad_to_multiple(planes: Tensor, multiple: int) -> Tensor:
    height, width = planes.shape[2:]
    if not (height % multiple or width % multiple):
        return planes
    return F.pad(planes, (0, -width % multiple, 0, -height % multiple), mode="replicate")


def gaussian_noise(shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape, np.float32))


def mirror_half(images: Pixels, rng: np.random.Generator) -> Pixels:
    mirrored = rng.random(len(images)) < 0.5
    return np.where(mirrored[:, None, None, None], images[:, :, ::-1], images)
