"""Memory formats and tensor operations that make the model faster on a CPU.

Promoted models carry a copy of this file, so it imports nothing of surg. The tuning that only
training needs is in `surg.training.cpu_tuning`.
"""

import torch
from torch import Tensor, nn

MIN_MULTIPLICATIONS_FOR_ONEDNN = 20_000_000  # below this, calling it costs more than it saves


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


class OneDNNLinear(nn.Linear):
    """A linear layer that runs large float32 inference on oneDNN.

    torch uses MKL for it, which takes twice as long on AMD's CPUs.
    """

    def forward(self, input: Tensor) -> Tensor:
        training = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")
        if training or torch.compiler.is_exporting():
            return super().forward(input)
        small = input.numel() * self.out_features < MIN_MULTIPLICATIONS_FOR_ONEDNN
        if small or not (input.is_cpu and torch.backends.mkldnn.is_available()):
            return super().forward(input)
        return super().forward(input.to_mkldnn()).to_dense()


def use_onednn_linear_layers(network: nn.Module) -> None:
    """Turn every `nn.Linear` into a `OneDNNLinear`, those of timm and transformers included."""
    for layer in network.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = OneDNNLinear
