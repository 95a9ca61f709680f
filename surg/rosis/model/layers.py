"""Small layers and tensor functions that several networks use.

A sequence is B × N × C, and maps are B × C × H × W. A `mask` is B × N, and false for padding.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CHANNELS_PER_HEAD = 32
NORM_EPSILON = 1e-5


class CrossAttention(nn.Module):
    """Multi-head cross-attention, with no residual connection."""

    def __init__(self, width: int, heads: int | None = None) -> None:
        super().__init__()
        self.heads = heads or math.gcd(width, max(1, width // CHANNELS_PER_HEAD))
        self.query = lecun_linear(width, width)
        self.key = lecun_linear(width, width)
        self.value = lecun_linear(width, width)
        self.out = lecun_linear(width, width)

    def forward(self, queries: Tensor, context: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.attend(self.query(queries), self.key(context), self.value(context), mask)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        """Apply attention and the output layer to inputs that are already projected."""
        attended = F.scaled_dot_product_attention(
            self._split_heads(queries),
            self._split_heads(keys),
            self._split_heads(values),
            attn_mask=None if mask is None else mask[:, None, None],
        )
        output: Tensor = self.out(attended.transpose(1, 2).flatten(2))
        return output

    def _split_heads(self, sequence: Tensor) -> Tensor:
        """Reshape B × N × C to B × heads × N × C/heads."""
        return sequence.unflatten(-1, (self.heads, -1)).transpose(1, 2)


class NormaliseFrames(nn.Module):
    """Turns uint8 frames (B × H × W × 3) into an image encoder's input (B × 3 × H × W)."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean))
        self.register_buffer("std", 255 * torch.tensor(std))

    def forward(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.std).permute(0, 3, 1, 2)


def lecun_linear(inputs: int, outputs: int) -> nn.Linear:
    """Return a linear layer with LeCun initialisation, which preserves its input's variance.

    With torch's smaller default, attention starts almost uniform and learns slowly.
    """
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=inputs**-0.5)
    nn.init.zeros_(layer.bias)
    return layer


def conv_bn_relu(inputs: int, outputs: int, kernel: int = 3) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def instance_norm(sequence: Tensor, mask: Tensor | None = None) -> Tensor:
    """Normalise each channel over the positions that are not padding, in float32."""
    sequence = sequence.float()
    if mask is None:
        centred = sequence - sequence.mean(1, keepdim=True)
        variance = centred.square().mean(1, keepdim=True)
    else:
        weights = (mask / mask.sum(1, keepdim=True))[..., None]  # B × N × 1
        centred = sequence - (sequence * weights).sum(1, keepdim=True)
        variance = (centred.square() * weights).sum(1, keepdim=True)
    return centred * (variance + NORM_EPSILON).rsqrt()


def resize(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(maps, size, mode="bilinear", align_corners=False)


def maps_to_sequence(maps: Tensor) -> Tensor:
    return maps.flatten(2).transpose(1, 2)


def sequence_to_maps(sequence: Tensor, size: tuple[int, ...]) -> Tensor:
    return sequence.unflatten(1, size).permute(0, 3, 1, 2)


def pixel_centres(size: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the centre of each pixel, row by row: N × (x, y), from 0 to 1."""
    height, width = size
    y = (torch.arange(height, device=device) + 0.5) / height
    x = (torch.arange(width, device=device) + 0.5) / width
    grid = torch.meshgrid(x, y, indexing="xy")
    return torch.stack(grid, -1).flatten(0, 1)


def sine_position_encoding(centres: Tensor, width: int) -> Tensor:
    """Encode N × (x, y) positions as N × `width` sines and cosines."""
    frequency_count = width // 4  # each gives a sine and a cosine, of x and of y
    scales = torch.logspace(0, -4, frequency_count + 1, device=centres.device)[:-1]
    frequencies = 2 * math.pi * scales
    angles = (centres[..., None] * frequencies).flatten(1)
    return torch.cat([angles.sin(), angles.cos()], 1)
