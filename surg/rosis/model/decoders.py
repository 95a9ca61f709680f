"""Pixel decoders: from four maps, finest first, to features at stride 4 and at stride 32.

transformers has the deformable one too, but as a private class that waits for the device in every
layer, which rules out a CUDA graph.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import as_maps, as_sequence, conv_block, pixel_centres, resize, sine_positions

HEADS = 8
POINTS = 4
LEVELS = 3
FEED_FORWARD_SCALE = 4
MOST_GROUPS = 32

Sizes = list[tuple[int, ...]]


class DeformableAttention(nn.Module):
    """Each query reads a few points around itself, on every level."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.offsets = nn.Linear(width, HEADS * LEVELS * POINTS * 2)
        self.weights = nn.Linear(width, HEADS * LEVELS * POINTS)
        self.value, self.out = nn.Linear(width, width), nn.Linear(width, width)
        for zero in (self.offsets.weight, *self.weights.parameters()):
            nn.init.zeros_(zero)
        for layer in (self.value, self.out):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        # Each head starts by looking 1 to 4 pixels away, in a direction of its own.
        angles = torch.arange(HEADS) * 2 * math.pi / HEADS
        directions = F.normalize(torch.stack([angles.cos(), angles.sin()], 1), math.inf)
        steps = directions[:, None, None] * torch.arange(1, POINTS + 1)[:, None]
        self.offsets.bias = nn.Parameter(steps.expand(-1, LEVELS, -1, -1).flatten())

    def forward(self, queries: Tensor, values: Tensor, centres: Tensor, sizes: Sizes) -> Tensor:
        def by_head(sequence: Tensor) -> Tensor:
            return sequence.float().unflatten(2, (HEADS, -1)).transpose(1, 2).flatten(0, 1)

        offsets = by_head(self.offsets(queries)).unflatten(2, (LEVELS, POINTS, 2))
        weights = by_head(self.weights(queries)).softmax(2).unflatten(2, (LEVELS, POINTS))
        levels = by_head(self.value(values)).split([math.prod(size) for size in sizes], 1)
        read = []
        for number, (level, size) in enumerate(zip(levels, sizes, strict=True)):
            x, y = offsets[:, :, number].unbind(-1)
            points = centres[:, None] + torch.stack([x / size[1], y / size[0]], -1)
            # Points before queries, so that the sum below runs over whole rows.
            grid = 2 * points.transpose(1, 2) - 1
            sampled = F.grid_sample(as_maps(level, size).contiguous(), grid, align_corners=False)
            read.append((sampled * weights[:, None, :, number].mT.contiguous()).sum(2))
        merged = (read[0] + read[1] + read[2]).view(len(queries), -1, queries.shape[1])
        result: Tensor = self.out(merged.transpose(1, 2))
        return result


class DeformableLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = DeformableAttention(width)
        hidden = FEED_FORWARD_SCALE * width
        self.feed_forward = nn.Sequential(
            nn.Linear(width, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, width)
        )
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, pixels: Tensor, positions: Tensor, centres: Tensor, sizes: Sizes) -> Tensor:
        read = self.attention(pixels + positions, pixels, centres, sizes)
        pixels = self.first_norm(pixels + read)
        result: Tensor = self.second_norm(pixels + self.feed_forward(pixels))
        return result


def _grouped(inputs: int, width: int, kernel: int = 1) -> nn.Sequential:
    norm = nn.GroupNorm(math.gcd(MOST_GROUPS, width // 4), width)
    return nn.Sequential(nn.Conv2d(inputs, width, kernel, padding=kernel // 2), norm)


class DeformableDecoder(nn.Module):
    def __init__(self, channels: list[int], width: int, layers: int) -> None:
        super().__init__()
        self.project = nn.ModuleList(_grouped(inputs, width) for inputs in channels)
        self.level_embeddings = nn.Parameter(torch.randn(LEVELS, width))
        self.layers = nn.ModuleList(DeformableLayer(width) for _ in range(layers))
        self.merge = _grouped(width, width, 3)

    def forward(self, stages: list[Tensor]) -> tuple[Tensor, Tensor]:
        fine, *levels = (project(maps) for project, maps in zip(self.project, stages, strict=True))
        sizes: Sizes = [tuple(level.shape[2:]) for level in levels]
        centres = [pixel_centres(size, fine.device) for size in sizes]
        positions = torch.cat(
            [
                sine_positions(points, fine.shape[1]) + embedding
                for points, embedding in zip(centres, self.level_embeddings, strict=True)
            ]
        )
        pixels = torch.cat([as_sequence(level) for level in levels], 1)
        for layer in self.layers:
            pixels = layer(pixels, positions, torch.cat(centres), sizes)
        finest, _, coarsest = pixels.split([len(points) for points in centres], 1)
        enlarged = resize(as_maps(finest, sizes[0]), fine.shape[2:])
        return F.relu(self.merge(fine + enlarged)), as_maps(coarsest, sizes[-1])


class ConvolutionalDecoder(nn.Module):
    """LAVT's: from the top down, enlarge, concatenate, and convolve twice."""

    def __init__(self, channels: list[int], width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(inputs) for inputs in channels)
        above = [channels[-1], width, width]
        self.steps = nn.ModuleList(
            nn.Sequential(conv_block(coarse + fine, width), conv_block(width, width))
            for coarse, fine in zip(above, channels[-2::-1], strict=True)
        )

    def forward(self, stages: list[Tensor]) -> tuple[Tensor, Tensor]:
        *finer, maps = (
            as_maps(norm(as_sequence(stage)), stage.shape[2:])
            for norm, stage in zip(self.norms, stages, strict=True)
        )
        outputs = []
        for step, fine in zip(self.steps, reversed(finer), strict=True):
            maps = step(torch.cat([resize(maps, fine.shape[2:]), fine], 1))
            outputs.append(maps)
        return maps, outputs[0]  # its coarsest output is at stride 16
