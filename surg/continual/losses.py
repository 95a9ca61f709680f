"""Losses that several methods share.

Logits are batch × channels × height × width, and labels are batch × height × width.
Labels are channel numbers, or IGNORE. `old_count` is the number of old channels, with background.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from surg.data.store.dataset import IGNORE

MASKED_LOGIT = -1e4  # gives a probability of 0, without the NaNs that -inf would cause


def merge_unlabelled_into_background(logits: Tensor, unlabelled: Tensor) -> Tensor:
    """Return logits in which the probability of each unlabelled class has moved to background.

    `unlabelled` (batch × channels) marks the classes that each frame's source does not label.
    """
    is_unlabelled = unlabelled[:, 1:, None, None]
    instruments = logits[:, 1:]
    merged = torch.cat([logits[:, :1], torch.where(is_unlabelled, instruments, MASKED_LOGIT)], 1)
    background = merged.logsumexp(1, keepdim=True)
    labelled = torch.where(is_unlabelled, MASKED_LOGIT, instruments)
    return torch.cat([background, labelled], 1)


def one_hot(labels: Tensor, channel_count: int) -> Tensor:
    """Return a boolean mask per channel, shaped like logits. Ignored pixels are false in all."""
    channels = torch.arange(channel_count, device=labels.device)
    return labels[:, None] == channels[:, None, None]


def merge_old_into_background(
    logits: Tensor, labels: Tensor, old_count: int
) -> tuple[Tensor, Tensor]:
    """Return logits and labels in which the old channels are one, as a step's labels have them."""
    background_or_old = logits[:, :old_count].logsumexp(1, keepdim=True)
    merged_logits = torch.cat([background_or_old, logits[:, old_count:]], 1)
    merged_labels = (labels - old_count + 1).clamp(min=0)
    return merged_logits, torch.where(labels == IGNORE, IGNORE, merged_labels)


def unbiased_cross_entropy(logits: Tensor, labels: Tensor, old_count: int) -> Tensor:
    """Return MiB's cross-entropy, in which a background label also matches any old class.

    Ignored pixels count as 0 in the mean, as in MiB's own training loop.
    """
    merged_logits, targets = merge_old_into_background(logits, labels, old_count)
    return F.cross_entropy(merged_logits, targets, ignore_index=IGNORE, reduction="none").mean()


def distillation(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Return the old channels' cross-entropy with the teacher's softmax, divided by their count."""
    old_count = teacher_logits.shape[1]
    log_probabilities = logits[:, :old_count].log_softmax(1)
    return -(teacher_logits.softmax(1) * log_probabilities).mean()


def unbiased_distillation(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Return MiB's distillation, in which the teacher's background also matches any new class."""
    old_count = teacher_logits.shape[1]
    background_and_new = torch.cat([logits[:, :1], logits[:, old_count:]], 1)
    background = background_and_new.logsumexp(1, keepdim=True)
    return distillation(torch.cat([background, logits[:, 1:old_count]], 1), teacher_logits)
