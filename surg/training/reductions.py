"""Means whose denominator depends on the batch."""

import torch
from torch import Tensor

from surg.training.ranks import rank_mean, world_size


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of the selected values, or 0 if there are none. It never waits for the device.

    Each rank divides by the ranks' mean count, so that their results average to the global mean.
    """
    return torch.where(mask, values, 0).sum() / rank_mean(mask.sum()).clamp(min=1 / world_size())
