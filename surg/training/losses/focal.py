"""The focal loss (Lin et al. 2017): cross-entropy in which easy pixels count for less."""

import torch.nn.functional as F
from torch import Tensor

from surg.data.store.dataset import IGNORE
from surg.training.losses import Loss
from surg.training.reductions import masked_mean

GAMMA = 2


class Focal(Loss):
    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        per_pixel = F.cross_entropy(logits, labels, ignore_index=IGNORE, reduction="none")
        true_probability = (-per_pixel).exp()
        return masked_mean((1 - true_probability) ** GAMMA * per_pixel, labels != IGNORE)


LOSS = Focal
