"""Per-class logit calibration: undoing the class shares of the blended set."""

import torch
from torch import Tensor, nn

SCALING_ROUNDS = 30


def fit_offsets(logits: Tensor, labels: Tensor, real_shares: Tensor, strength: float) -> Tensor:
    """The offset of each channel that minimises cross-entropy, once the pixels are reweighted.

    `logits` is pixels × channels. At strength 1 each class weighs as much as its real share; at 0,
    as much as its share of these pixels. A class without pixels is left as it is.
    """
    counts = torch.bincount(labels, minlength=logits.shape[1]).float()
    present = counts > 0
    class_weights = torch.where(present, (real_shares * counts.sum() / counts) ** strength, 0)
    wanted, weights = class_weights * counts, class_weights[labels]
    offsets = torch.zeros_like(counts)
    # At the minimum, each class is predicted as much as it occurs; scale towards that.
    for _ in range(SCALING_ROUNDS):
        predicted = weights @ (logits + offsets).softmax(1)
        offsets += torch.where(present, (wanted / predicted.clamp(min=1e-12)).log(), 0)
    return torch.where(present, offsets - offsets[present][0], 0)


@torch.no_grad()
def fold_offsets(classifier: nn.Conv2d, offsets: Tensor) -> None:
    assert classifier.bias is not None
    classifier.bias += offsets
