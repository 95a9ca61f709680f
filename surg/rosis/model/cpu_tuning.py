"""Choices that are made for speed on a CPU: memory layouts and batch sizes."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Larger batches fall out of a CPU's cache, and smaller ones leave a GPU idle.
CPU_PIXELS_PER_BATCH = 8 * 128 * 224
GPU_PIXELS_PER_BATCH = 48 * 480 * 480


def inference_batch_size(device: torch.device, size: tuple[int, int]) -> int:
    """Return how many (frame, prompt) pairs to run at once, for frames of this size."""
    pixel_budget = CPU_PIXELS_PER_BATCH if device.type == "cpu" else GPU_PIXELS_PER_BATCH
    height, width = size
    return max(1, pixel_budget // (height * width))


def weighted_grid_sample(maps: Tensor, points: Tensor, weights: Tensor) -> Tensor:
    """Sample maps at each query's points, and return the weighted sums: B × C × queries.

    The tensors are made contiguous, with points before queries, so that the sum adds whole rows.

    Args:
        maps: B × C × H × W.
        points: B × queries × points × (x, y), from 0 to 1.
        weights: B × queries × points.
    """
    grid = 2 * points.transpose(1, 2) - 1
    sampled = F.grid_sample(maps.contiguous(), grid, align_corners=False)
    weights = weights[:, None].mT.contiguous()  # B × 1 × points × queries
    return (sampled * weights).sum(2)
