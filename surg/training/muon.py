"""The Muon optimiser for hidden weight matrices, with AdamW for all other parameters.

`torch.optim.Muon` takes neither convolutions nor biases, so it cannot train a decoder.
"""

import math
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
MIN_CHANNELS = 16  # narrower layers, such as those on RGB or depthwise ones, are left to AdamW
UPDATE_RMS = 0.2  # about that of AdamW's updates, so that one learning rate suits both
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEPS = 5


def orthogonalise(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors, and singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = a * matrix + (b * gram + c * gram @ gram) @ matrix
    return matrix


class Muon(torch.optim.AdamW):
    """Moves each weight matrix along its orthogonalised momentum. A kernel counts as a matrix."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if group.get("is_classifier"):
                continue
            for weight in group["params"]:
                is_matrix = weight.ndim > 1 and min(weight.shape[:2]) >= MIN_CHANNELS
                if is_matrix and weight.grad is not None:
                    self._update_matrix(weight, weight.grad, group)
                    weight.grad = None  # so that AdamW skips it
        super().step()

    def _update_matrix(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        momentum = state["momentum"].lerp_(gradient, 1 - MOMENTUM)
        nesterov = gradient.lerp(momentum, MOMENTUM).flatten(1)
        update = orthogonalise(nesterov) * UPDATE_RMS * math.sqrt(max(nesterov.shape))
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(group["lr"] * update.reshape(weight.shape))
