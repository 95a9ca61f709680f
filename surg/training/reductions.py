"""A masked mean that works in CUDA graphs and in data-parallel training."""

import torch
from torch import Tensor

from surg.training.distributed import mean_over_ranks, world_size


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of the values where `mask` is true, or 0 if there are none.

    It never waits for the GPU. Each rank divides by the mean count over all ranks, so that their
    results average to the global mean.
    """
    total = torch.where(mask, values, 0).sum()
    count = mean_over_ranks(mask.sum())
    return total / count.clamp(min=1 / world_size())
