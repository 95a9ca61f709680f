"""The Class Desensitization Loss, L = α·L_CD + β·(L_CE + L_BCE).

Logits are samples × channels × height × width, and labels are samples × height × width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from surg.data.store.dataset import IGNORE
from surg.training.reductions import masked_mean


def binary_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return sigmoid cross-entropy with one-hot labels, averaged over channels and valid pixels."""
    valid = labels != IGNORE
    true_logit = logits.gather(1, (labels * valid)[:, None])[:, 0]
    # Σ_c softplus(z_c) − z_true is that loss summed over channels, with no one-hot tensor.
    per_pixel = F.softplus(logits).sum(1) - true_logit
    return masked_mean(per_pixel, valid) / logits.shape[1]


def contrastive(features: Tensor, coverage: Tensor, class_ids: Tensor, margin: float) -> Tensor:
    """Return L_CD, which pulls each later paste towards the first if their classes match.

    Otherwise it pushes them apart, up to `margin`. Pairs with a fully hidden paste are skipped.

    Args:
        features: samples × channels × height × width.
        coverage: samples × pastes × height × width; the share of each cell that a paste covers.
        class_ids: samples × pastes.
        margin: The squared distance beyond which different classes add no loss.
    """
    height, width = features.shape[2:]
    if coverage.shape[2:] != (height, width):
        coverage = F.adaptive_avg_pool2d(coverage, (height, width))
    cell_weights = coverage.flatten(2).to(features.dtype)  # samples × pastes × cells
    cell_features = features.flatten(2).transpose(1, 2)  # samples × cells × channels
    # Once normalised, the sum over a mask equals the mean.
    embeddings = F.normalize((cell_weights @ cell_features).float(), dim=2)
    distance = (embeddings[:, 1:] - embeddings[:, :1]).square().sum(2)  # samples × later pastes
    same_class = class_ids[:, 1:] == class_ids[:, :1]
    visible = coverage.flatten(2).sum(2) > 0
    losses = torch.where(same_class, distance, (margin - distance).clamp(min=0)) / 2
    return masked_mean(losses, visible[:, 1:] & visible[:, :1])
