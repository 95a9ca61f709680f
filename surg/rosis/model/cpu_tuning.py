"""Choices that are made for speed on a CPU: oneDNN kernels, memory layouts and batch sizes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MIN_MULTIPLICATIONS_FOR_ONEDNN = 20_000_000  # below this, calling it costs more than it saves

# Larger batches fall out of a CPU's cache, and smaller ones leave a GPU idle.
CPU_PIXELS_PER_BATCH = 8 * 128 * 224
GPU_PIXELS_PER_BATCH = 48 * 480 * 480


class OneDNNLinear(nn.Linear):
    """A linear layer that runs large float32 inference on oneDNN.

    torch uses MKL for it, which takes twice as long on AMD's CPUs.
    """

    def forward(self, input: Tensor) -> Tensor:
        training = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")
        small = input.numel() * self.out_features < MIN_MULTIPLICATIONS_FOR_ONEDNN
        if training or small or not (input.is_cpu and torch.backends.mkldnn.is_available()):
            return super().forward(input)
        return super().forward(input.to_mkldnn()).to_dense()


def use_onednn_linear_layers(network: nn.Module) -> None:
    """Turn every `nn.Linear` into a `OneDNNLinear`, those of timm and transformers included."""
    for layer in network.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = OneDNNLinear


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
