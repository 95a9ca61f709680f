"""Small layers that several networks use. Sequences are batch × positions × channels."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CHANNELS_PER_HEAD = 32
NORM_EPSILON = 1e-5
LEAST_PRODUCTS_FOR_ONEDNN = 20_000_000  # below this, calling it costs more than it saves


class Attention(nn.Module):
    """Multi-head cross-attention, with no residual. `real` hides padding among the keys."""

    def __init__(self, width: int, heads: int | None = None) -> None:
        super().__init__()
        self.heads = heads or math.gcd(width, max(1, width // CHANNELS_PER_HEAD))
        self.query, self.key, self.value, self.out = (unit_linear(width, width) for _ in range(4))

    def forward(self, queries: Tensor, keys: Tensor, real: Tensor | None = None) -> Tensor:
        return self.attend(self.query(queries), self.key(keys), self.value(keys), real)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, real: Tensor | None) -> Tensor:
        """For inputs that are projected already."""
        parts = (x.unflatten(-1, (self.heads, -1)).transpose(1, 2) for x in (queries, keys, values))
        mask = None if real is None else real[:, None, None]
        mixed = F.scaled_dot_product_attention(*parts, attn_mask=mask)  # type: ignore[misc]
        result: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return result


def unit_linear(inputs: int, outputs: int) -> nn.Linear:
    """Starts by keeping the scale. With less, attention starts uniform and is slow to wake."""
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=inputs**-0.5)
    nn.init.zeros_(layer.bias)
    return layer


class FastLinear(nn.Linear):
    """torch leaves float32 products to MKL, which takes twice oneDNN's time on AMD's CPUs."""

    def forward(self, input: Tensor) -> Tensor:
        training = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")
        small = input.numel() * self.out_features < LEAST_PRODUCTS_FOR_ONEDNN
        if training or small or not (input.is_cpu and torch.backends.mkldnn.is_available()):
            return super().forward(input)
        return super().forward(input.to_mkldnn()).to_dense()


def with_fast_linear_layers[M: nn.Module](network: M) -> M:
    """In place, so that it reaches those of timm and transformers too."""
    for layer in network.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = FastLinear
    return network


def instance_norm(sequence: Tensor, real: Tensor | None = None) -> Tensor:
    """Standardise each channel over the (real) positions."""
    sequence = sequence.float()
    if real is None:
        centred = sequence - sequence.mean(1, keepdim=True)
        variance = centred.square().mean(1, keepdim=True)
    else:
        share = (real / real.sum(1, keepdim=True))[..., None]
        centred = sequence - (sequence * share).sum(1, keepdim=True)
        variance = (centred.square() * share).sum(1, keepdim=True)
    return centred * (variance + NORM_EPSILON).rsqrt()


def resize(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(maps, size, mode="bilinear", align_corners=False)


def as_sequence(maps: Tensor) -> Tensor:
    return maps.flatten(2).transpose(1, 2)


def as_maps(sequence: Tensor, size: tuple[int, ...]) -> Tensor:
    return sequence.unflatten(1, size).permute(0, 3, 1, 2)


def pixel_centres(size: tuple[int, ...], device: torch.device) -> Tensor:
    """Positions × (x, y), from 0 to 1."""
    y, x = ((torch.arange(side, device=device) + 0.5) / side for side in size)
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1).flatten(0, 1)


def sine_positions(centres: Tensor, width: int) -> Tensor:
    count = width // 4
    frequencies = 2 * math.pi * torch.logspace(0, -4, count + 1, device=centres.device)[:-1]
    angles = (centres[..., None] * frequencies).flatten(1)
    return torch.cat([angles.sin(), angles.cos()], 1)


def conv_block(inputs: int, outputs: int, kernel: int = 3) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Standardise(nn.Module):
    """From uint8 frames (batch × height × width × RGB) to an image encoder's input."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean))
        self.register_buffer("std", 255 * torch.tensor(std))

    def forward(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.std).permute(0, 3, 1, 2)
