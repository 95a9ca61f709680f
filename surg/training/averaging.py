"""An exponential moving average of a model's weights."""

import torch
from torch import Tensor, nn


class WeightAverage(nn.Module):
    """Averages the weights and batch-norm statistics. Its buffers are checkpointed.

    torch's `AveragedModel` reads its update count on the host, which a CUDA graph cannot replay.
    """

    total_weight: Tensor

    def __init__(self, model: nn.Module, decay: float) -> None:
        super().__init__()
        self._decay = decay
        self._model = [model]  # in a list, so that it does not become a submodule
        self.averages = nn.Module()
        for index, tensor in enumerate(self._tensors()):
            self.averages.register_buffer(str(index), tensor.clone())
        self.register_buffer("total_weight", torch.zeros(()))

    def _tensors(self) -> list[Tensor]:
        state = self._model[0].state_dict()
        return [tensor for tensor in state.values() if tensor.is_floating_point()]

    def update(self) -> None:
        """Add the model's current weights. The initial ones have no part in the average."""
        self.total_weight.mul_(self._decay).add_(1)
        rate = 1 / self.total_weight
        for average, tensor in zip(self.averages.buffers(), self._tensors(), strict=True):
            average.lerp_(tensor, rate)

    def copy_to_model(self) -> None:
        for average, tensor in zip(self.averages.buffers(), self._tensors(), strict=True):
            tensor.copy_(average)
