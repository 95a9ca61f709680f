"""Means whose denominator depends on the batch."""

import torch
from torch import Tensor


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of the selected values, or 0 if there are none. It never waits for the device."""
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)
