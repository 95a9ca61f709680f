"""The sums from which a class-balanced ridge regression is solved, and which steps carry along.

They are kept per class, since a class's weight depends on counts that later steps still change.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from surg.models.weights import Weights

BLOCK_SIZE = 256  # rows of a Gram matrix that are computed at once


class RidgeSums:
    """Weighted sums of x·xᵀ and of x·yᵀ, where x is a sample's features followed by a 1.

    A sample belongs to the class that is highest in its target y.
    """

    def __init__(self, feature_count: int, class_count: int, device: torch.device) -> None:
        size = feature_count + 1
        # These are symmetric, so only their upper triangles are valid.
        self._grams = torch.zeros(class_count, size, size, device=device)
        self._targets = torch.zeros(class_count, size, class_count, device=device)
        self._upper = torch.ones(size, size, dtype=torch.bool, device=device).triu()

    def add(self, features: Tensor, targets: Tensor, weights: Tensor) -> None:
        """Add samples. `features` is samples × features, and `targets` is samples × classes."""
        classes = targets.argmax(1)
        for channel in classes.unique().tolist():
            in_class = classes == channel
            scale = weights[in_class, None].sqrt()
            inputs = F.pad(features[in_class], (0, 1), value=1.0).mul_(scale)
            self._targets[channel].addmm_(inputs.T, scale * targets[in_class])
            for start in range(0, inputs.shape[1], BLOCK_SIZE):
                block = slice(start, start + BLOCK_SIZE)
                self._grams[channel, block, start:].addmm_(inputs[:, block].T, inputs[:, start:])

    def solve(self, penalty: float, balance: float) -> tuple[Tensor, Tensor]:
        """Return the weight (classes × features) and the bias that fit all samples so far.

        They minimise the weighted mean of the squared errors, plus `penalty` times the squared
        weights. Each sample's weight is divided by its class's total, to the power `balance`.
        """
        totals = self._grams[:, -1, -1].double()
        class_weights = torch.where(totals > 0, totals**-balance, 0)
        class_weights /= class_weights @ totals

        gram = torch.zeros_like(self._grams[0], dtype=torch.float64)
        for class_weight, class_gram in zip(class_weights.tolist(), self._grams, strict=True):
            gram.add_(class_gram, alpha=class_weight)
        gram = torch.where(self._upper, gram, gram.T)
        gram.diagonal()[:-1] += penalty
        targets = torch.einsum("c,cft->ft", class_weights, self._targets.double())
        solution = torch.linalg.solve(gram, targets).float()  # (features + 1) × classes
        return solution[:-1].T, solution[-1]

    def tensors(self) -> Weights:
        """Return the sums, for `restore`."""
        triangles = [gram.masked_select(self._upper) for gram in self._grams]
        return {"grams": torch.stack(triangles), "targets": self._targets}

    def restore(self, tensors: Weights) -> None:
        """Start from an earlier step's sums, which have only the first classes."""
        old_count = len(tensors["grams"])
        self._targets[:old_count, :, :old_count] = tensors["targets"]
        for gram, triangle in zip(self._grams, tensors["grams"], strict=False):
            gram.masked_scatter_(self._upper, triangle.to(gram.device))
