"""Instruments that a method keeps from each step, and pastes over the frames of later ones."""

import numpy as np
import torch
from torch import Tensor

from surg.continual.method import StepContext
from surg.models.weights import Weights


def collect_exemplars(lesson: StepContext, per_class: int) -> Weights:
    """Those carried so far, and the step's own: frames that are blank but for one class."""
    missing = dict.fromkeys(
        range(lesson.step.old_channel_count, len(lesson.step.channels)), per_class
    )
    kept = {name: [lesson.carried[name]] if lesson.carried else [] for name in ("images", "labels")}
    for frame in np.random.default_rng(lesson.session.seed).permutation(lesson.frame_count):
        images, labels = lesson.read(np.array([frame]))
        for channel in missing:
            if missing[channel] and (shown := labels == channel).any():
                missing[channel] -= 1
                kept["images"].append(images * shown[..., None])
                kept["labels"].append((labels * shown).to(torch.uint8))
        if not any(missing.values()):
            break
    return {name: torch.cat(parts) for name, parts in kept.items()}


def paste_exemplars(exemplars: Weights, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Every other frame gets one, behind whatever is labelled there."""
    drawn = torch.randint(len(exemplars["labels"]), (len(labels),), device=labels.device)
    pasted = exemplars["labels"][drawn]
    covered = (pasted > 0) & (labels == 0)
    covered[::2].zero_()
    return (
        torch.where(covered[..., None], exemplars["images"][drawn], images),
        torch.where(covered, pasted, labels),
    )
