"""Losses that several methods share. Labels are channel numbers, or IGNORE."""

import torch
import torch.nn.functional as F
from torch import Tensor

from surg.data.store.dataset import IGNORE
from surg.training.reductions import masked_mean

NEVER = -1e4  # a logit whose probability is 0, without the NaNs that infinity breeds


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Averaged over valid pixels; 0 if there are none."""
    per_pixel = F.cross_entropy(logits, labels, ignore_index=IGNORE, reduction="none")
    return masked_mean(per_pixel, labels != IGNORE)


def merge_unlabelled_into_background(logits: Tensor, unlabelled: Tensor) -> Tensor:
    """Count as background each channel (batch × channels) that a frame's source does not label."""
    hidden = unlabelled[:, 1:, None, None]
    instruments = logits[:, 1:]
    background = torch.cat([logits[:, :1], torch.where(hidden, instruments, NEVER)], 1)
    return torch.cat(
        [background.logsumexp(1, keepdim=True), torch.where(hidden, NEVER, instruments)], 1
    )


def one_hot(labels: Tensor, channel_count: int) -> Tensor:
    """Batch × channels × height × width; ignored pixels are false in every channel."""
    return labels[:, None] == torch.arange(channel_count, device=labels.device)[:, None, None]


def unbiased_cross_entropy(logits: Tensor, labels: Tensor, old_count: int) -> Tensor:
    """Background may be any old class. Ignored pixels count as 0, as in MiB's own training loop."""
    merged = torch.cat([logits[:, :old_count].logsumexp(1, keepdim=True), logits[:, old_count:]], 1)
    targets = torch.where(labels == IGNORE, IGNORE, (labels - old_count + 1).clamp(min=0))
    return F.cross_entropy(merged, targets, ignore_index=IGNORE, reduction="none").mean()


def distillation(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Cross-entropy against the teacher's softmax, divided by its channel count."""
    student = logits[:, : teacher_logits.shape[1]].log_softmax(1)
    return -(teacher_logits.softmax(1) * student).mean()


def unbiased_distillation(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """The teacher's background may be any new class."""
    old_count = teacher_logits.shape[1]
    background = torch.cat([logits[:, :1], logits[:, old_count:]], 1).logsumexp(1, keepdim=True)
    return distillation(torch.cat([background, logits[:, 1:old_count]], 1), teacher_logits)
