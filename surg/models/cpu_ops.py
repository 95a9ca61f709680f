"""Memory formats and tensor operations that make the model faster on a CPU.

Promoted models carry a copy of this file, so it imports nothing of surg. The tuning that only
training needs is in `surg.training.cpu_tuning`.
"""

import torch
from torch import Tensor, nn


def use_channels_last(module: nn.Module) -> None:
    """Convert the weights to channels-last, for which oneDNN has its fastest convolutions."""
    module.to(memory_format=torch.channels_last)


def to_channels_first(logits: Tensor) -> Tensor:
    """Return the logits in the default memory format.

    Logits have few channels, and with channels last, MiB's losses take 40% longer on a CPU.
    """
    return logits.contiguous()


def argmax_channels(logits: Tensor) -> Tensor:
    """Return `logits.argmax(1)`, which on a CPU takes at least five times as long as this does."""
    return logits.max(1).indices


def concat_channels(maps: list[Tensor]) -> Tensor:
    """Return `torch.cat(maps, 1)`, and give each input a dense channels-last gradient.

    `cat` passes back slices of its gradient. On a CPU, the layers behind it have no fast kernels
    for those.
    """
    for part in maps:
        if part.requires_grad and part.is_cpu:
            part.register_hook(lambda grad: grad.contiguous(memory_format=torch.channels_last))
    return torch.cat(maps, 1)
