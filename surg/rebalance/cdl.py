"""The Class Desensitization Loss: L = α·L_CD + β·(L_CE + L_BCE). Our Dice term may join it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from surg.data.store.dataset import IGNORE
from surg.training.reductions import masked_mean


def binary_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Sigmoid cross-entropy against one-hot labels, averaged over channels and valid pixels."""
    valid = labels != IGNORE
    true_logit = logits.gather(1, (labels * valid)[:, None])[:, 0]
    # Σ_c softplus(z_c) − z_true is that loss summed over channels, with no one-hot tensor.
    return masked_mean(F.softplus(logits).sum(1) - true_logit, valid) / logits.shape[1]


def soft_dice(logits: Tensor, labels: Tensor) -> Tensor:
    """One minus the mean Dice over channels. Like mIoU, it weighs small and large classes alike."""
    predicted = logits.softmax(1) * (labels != IGNORE)[:, None]
    true = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)[:, None, None]
    shared, total = (predicted * true).sum((0, 2, 3)), (predicted + true).sum((0, 2, 3))
    return 1 - ((2 * shared + 1) / (total + 1)).mean()


def contrastive(features: Tensor, coverage: Tensor, class_ids: Tensor, margin: float) -> Tensor:
    """Pull each later paste towards the first if their classes match; else push it away.

    `coverage` (samples × pastes × height × width) is the share of each feature cell that a paste
    shows. Pairs with a fully hidden paste are skipped.
    """
    pooled = coverage.flatten(2).to(features.dtype) @ features.flatten(2).transpose(1, 2)
    embeddings = F.normalize(pooled.float(), dim=2)  # so a sum over the mask serves as its mean
    distance = (embeddings[:, 1:] - embeddings[:, :1]).square().sum(2)
    same = class_ids[:, 1:] == class_ids[:, :1]
    visible = coverage.flatten(2).sum(2) > 0
    losses = torch.where(same, distance, (margin - distance).clamp(min=0)) / 2
    return masked_mean(losses, visible[:, 1:] & visible[:, :1])
