"""Per-class logit offsets, which correct for the class frequencies of the blended set."""

import torch
from torch import Tensor, nn

SCALING_ITERATIONS = 30


def fit_offsets(logits: Tensor, labels: Tensor, real_shares: Tensor, strength: float) -> Tensor:
    """Return the offset of each channel that minimises a class-weighted cross-entropy.

    `logits` is pixels × channels. At strength 1, each class's total weight is its real share; at 0,
    it is its share of these pixels. A class without pixels gets an offset of 0.
    """
    counts = torch.bincount(labels, minlength=logits.shape[1]).float()
    present = counts > 0
    class_weights = torch.where(present, (real_shares * counts.sum() / counts) ** strength, 0)
    pixel_weights = class_weights[labels]
    true_totals = class_weights * counts
    offsets = torch.zeros_like(counts)
    # Iterative scaling: at the minimum, each class is predicted as often as it occurs.
    for _ in range(SCALING_ITERATIONS):
        predicted_totals = pixel_weights @ (logits + offsets).softmax(1)
        correction = (true_totals / predicted_totals.clamp(min=1e-12)).log()
        offsets += torch.where(present, correction, 0)
    # Softmax ignores a common shift, so fix the first class at 0.
    return torch.where(present, offsets - offsets[present][0], 0)


@torch.no_grad()
def add_offsets_to_bias(classifier: nn.Conv2d, offsets: Tensor) -> None:
    """Add the offsets to the classifier's bias, so that the saved model needs no extra step."""
    assert classifier.bias is not None
    classifier.bias += offsets
