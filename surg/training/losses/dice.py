"""The soft Dice loss, pooled over the batch."""

import torch
from torch import Tensor

from surg.data.store.dataset import IGNORE
from surg.training.distributed import sum_over_ranks
from surg.training.losses import Loss


def soft_dice(logits: Tensor, labels: Tensor) -> Tensor:
    """Return one minus the mean Dice over channels. Like mIoU, it weighs all classes equally."""
    predicted = logits.softmax(1) * (labels != IGNORE)[:, None]
    channels = torch.arange(logits.shape[1], device=logits.device)
    one_hot = labels[:, None] == channels[:, None, None]
    intersection = sum_over_ranks((predicted * one_hot).sum((0, 2, 3)))
    total = sum_over_ranks((predicted + one_hot).sum((0, 2, 3)))
    dice = (2 * intersection + 1) / (total + 1)
    return 1 - dice.mean()


class Dice(Loss):
    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return soft_dice(logits, labels)


LOSS = Dice
