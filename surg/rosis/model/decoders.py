"""Pixel decoders.

Each takes the encoder's four feature maps, finest first. It returns fine features at stride 4, for
the mask, and coarse ones, for the existence head.

transformers has a deformable decoder too, but it is a private class that synchronises with the GPU
in every layer, which rules out a CUDA graph.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cpu_tuning import weighted_grid_sample
from .layers import (
    conv_bn_relu,
    maps_to_sequence,
    pixel_centres,
    resize,
    sequence_to_maps,
    sine_position_encoding,
)

HEADS = 8
POINTS = 4  # sampled per query, head and level
LEVELS = 3  # strides 8, 16 and 32
FEED_FORWARD_SCALE = 4
MAX_NORM_GROUPS = 32

LevelSizes = list[tuple[int, ...]]  # each level's height and width


class DeformableAttention(nn.Module):
    """Multi-scale deformable attention: each query samples a few nearby points on every level."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.offsets = nn.Linear(width, HEADS * LEVELS * POINTS * 2)
        self.weights = nn.Linear(width, HEADS * LEVELS * POINTS)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)
        for parameter in (self.offsets.weight, *self.weights.parameters()):
            nn.init.zeros_(parameter)
        for layer in (self.value, self.out):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        # At first, each head samples 1 to 4 pixels away, in a direction of its own.
        angles = torch.arange(HEADS) * 2 * math.pi / HEADS
        directions = F.normalize(torch.stack([angles.cos(), angles.sin()], 1), math.inf)
        distances = torch.arange(1, POINTS + 1)
        offsets = directions[:, None, None] * distances[:, None]  # heads × 1 × points × 2
        self.offsets.bias = nn.Parameter(offsets.expand(-1, LEVELS, -1, -1).flatten())

    def forward(
        self, queries: Tensor, values: Tensor, centres: Tensor, sizes: LevelSizes
    ) -> Tensor:
        """Return B × N × C, where N counts the pixels of all levels.

        `queries` and `values` are B × N × C too, and `centres` holds the queries' positions: N × 2.
        """
        batch_size, query_count, _ = queries.shape
        # From here on, the first dimension is B·heads.
        offsets = _heads_to_batch(self.offsets(queries)).unflatten(2, (LEVELS, POINTS, 2))
        weights = _heads_to_batch(self.weights(queries)).softmax(2).unflatten(2, (LEVELS, POINTS))
        values = _heads_to_batch(self.value(values))
        values_by_level = values.split([height * width for height, width in sizes], 1)

        sampled = []
        for level, (height, width) in enumerate(sizes):
            x, y = offsets[:, :, level].unbind(-1)  # in pixels of this level
            points = centres[:, None] + torch.stack([x / width, y / height], -1)
            maps = sequence_to_maps(values_by_level[level], (height, width))
            sampled.append(weighted_grid_sample(maps, points, weights[:, :, level]))
        total = sum(sampled[1:], start=sampled[0])  # B·heads × C/heads × N
        output: Tensor = self.out(total.view(batch_size, -1, query_count).transpose(1, 2))
        return output


class DeformableLayer(nn.Module):
    """A post-norm transformer layer with deformable attention."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = DeformableAttention(width)
        hidden = FEED_FORWARD_SCALE * width
        self.feed_forward = nn.Sequential(
            nn.Linear(width, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, width)
        )
        self.first_norm = nn.LayerNorm(width)
        self.second_norm = nn.LayerNorm(width)

    def forward(
        self, pixels: Tensor, positions: Tensor, centres: Tensor, sizes: LevelSizes
    ) -> Tensor:
        attended = self.attention(pixels + positions, pixels, centres, sizes)
        pixels = self.first_norm(pixels + attended)
        output: Tensor = self.second_norm(pixels + self.feed_forward(pixels))
        return output


class DeformableDecoder(nn.Module):
    """Mask2Former's pixel decoder. Its coarse output is at stride 32."""

    def __init__(self, channels: list[int], width: int, layers: int) -> None:
        super().__init__()
        self.project = nn.ModuleList(_conv_group_norm(inputs, width) for inputs in channels)
        self.level_embeddings = nn.Parameter(torch.randn(LEVELS, width))
        self.layers = nn.ModuleList(DeformableLayer(width) for _ in range(layers))
        self.merge = _conv_group_norm(width, width, 3)

    def forward(self, stages: list[Tensor]) -> tuple[Tensor, Tensor]:
        projected = [project(maps) for project, maps in zip(self.project, stages, strict=True)]
        stride_4, *levels = projected
        sizes: LevelSizes = [tuple(level.shape[2:]) for level in levels]
        centres = [pixel_centres(size, stride_4.device) for size in sizes]
        positions = torch.cat(
            [
                sine_position_encoding(level_centres, stride_4.shape[1]) + embedding
                for level_centres, embedding in zip(centres, self.level_embeddings, strict=True)
            ]
        )

        pixels = torch.cat([maps_to_sequence(level) for level in levels], 1)  # B × N × C
        for layer in self.layers:
            pixels = layer(pixels, positions, torch.cat(centres), sizes)

        stride_8, _, stride_32 = pixels.split([height * width for height, width in sizes], 1)
        upsampled = resize(sequence_to_maps(stride_8, sizes[0]), stride_4.shape[2:])
        fine = F.relu(self.merge(stride_4 + upsampled))
        return fine, sequence_to_maps(stride_32, sizes[-1])


class ConvolutionalDecoder(nn.Module):
    """LAVT's top-down decoder: upsample, concatenate, and convolve twice.

    Its coarse output is at stride 16.
    """

    def __init__(self, channels: list[int], width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(inputs) for inputs in channels)
        top_down_channels = [channels[-1], width, width]
        skip_channels = reversed(channels[:-1])
        self.steps = nn.ModuleList(
            nn.Sequential(conv_bn_relu(top_down + skip, width), conv_bn_relu(width, width))
            for top_down, skip in zip(top_down_channels, skip_channels, strict=True)
        )

    def forward(self, stages: list[Tensor]) -> tuple[Tensor, Tensor]:
        normalised = [
            sequence_to_maps(norm(maps_to_sequence(stage)), stage.shape[2:])
            for norm, stage in zip(self.norms, stages, strict=True)
        ]
        *skips, maps = normalised
        outputs = []
        for step, skip in zip(self.steps, reversed(skips), strict=True):
            upsampled = resize(maps, skip.shape[2:])
            maps = step(torch.cat([upsampled, skip], 1))
            outputs.append(maps)
        return outputs[-1], outputs[0]


def _heads_to_batch(sequence: Tensor) -> Tensor:
    """Reshape B × N × C to B·heads × N × C/heads, in float32."""
    return sequence.float().unflatten(2, (HEADS, -1)).transpose(1, 2).flatten(0, 1)


def _conv_group_norm(inputs: int, width: int, kernel: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, width, kernel, padding=kernel // 2)
    groups = math.gcd(MAX_NORM_GROUPS, width // 4)
    return nn.Sequential(convolution, nn.GroupNorm(groups, width))
