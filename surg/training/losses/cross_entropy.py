"""Cross-entropy, averaged over the pixels that are not ignored."""

import torch.nn.functional as F
from torch import Tensor

from surg.data.store.dataset import IGNORE
from surg.training.losses import Loss
from surg.training.reductions import masked_mean


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean cross-entropy of the pixels that are not ignored, or 0 if all are."""
    per_pixel = F.cross_entropy(logits, labels, ignore_index=IGNORE, reduction="none")
    return masked_mean(per_pixel, labels != IGNORE)


class CrossEntropy(Loss):
    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(logits, labels)


LOSS = CrossEntropy
