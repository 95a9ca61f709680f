"""Exemplar replay: stores instruments from each step, and pastes them into later steps' frames.

An exemplar is a frame that is blank except for one class. Exemplars are stored as two tensors,
`images` (count × height × width × 3) and `labels` (count × height × width).
"""

import numpy as np
import torch
from torch import Tensor

from surg.continual.method import StepContext
from surg.models.weights import Weights


def collect_exemplars(context: StepContext, per_class: int) -> Weights:
    """Return the earlier steps' exemplars, and up to `per_class` for each new class."""
    new_channels = range(context.step.old_channel_count, len(context.step.channels))
    still_needed = dict.fromkeys(new_channels, per_class)
    images = [context.carried["images"]] if context.carried else []
    labels = [context.carried["labels"]] if context.carried else []
    rng = np.random.default_rng(context.training.seed)
    for index in rng.permutation(context.frame_count):
        image, label_map = context.read(np.array([index]))
        for channel in new_channels:
            mask = label_map == channel
            if still_needed[channel] and mask.any():
                still_needed[channel] -= 1
                images.append(image * mask[..., None])
                labels.append((label_map * mask).to(torch.uint8))
        if not any(still_needed.values()):
            break
    return {"images": torch.cat(images), "labels": torch.cat(labels)}


def paste_exemplars(exemplars: Weights, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Paste a random exemplar into every second frame of a batch, on background pixels only."""
    chosen = torch.randint(len(exemplars["labels"]), (len(labels),), device=labels.device)
    exemplar_images = exemplars["images"][chosen]
    exemplar_labels = exemplars["labels"][chosen]
    pasted = (exemplar_labels > 0) & (labels == 0)  # batch × height × width
    pasted[::2].zero_()
    return (
        torch.where(pasted[..., None], exemplar_images, images),
        torch.where(pasted, exemplar_labels, labels),
    )
