"""Post-processing: presence thresholds, one class per connected component, and a minimum area.

It maps coarse logits (batch × channels × height × width) to new ones, so it works for any frame
size and in an exported graph. Channel 0 is background. Promoted models carry this file.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .cpu_ops import argmax_channels

SUPPRESSED = 20.0  # how far below background a suppressed logit lies
# A class's confidence is its mean probability on this share of the frame, where that is highest.
CONFIDENCE_AREA = 0.005
# An exported graph cannot stop when it is done. A spiral that fills the grid needs fewer.
EXPORTED_LABELLING_ROUNDS = 16


@dataclass(frozen=True, kw_only=True)
class Postprocessor:
    """Applies the three steps in order. With the defaults, it changes nothing."""

    thresholds: tuple[float, ...] = ()  # for each channel but background, the least confidence
    vote: bool = False  # give each component of foreground its most probable class
    min_area: float = 0.0  # drop components under this share of the frame

    def __call__(self, logits: Tensor) -> Tensor:
        logits = self.suppress_absent_classes(logits)
        if self.vote or self.min_area:
            logits = self.clean_components(logits, foreground_components(logits))
        return logits

    def suppress_absent_classes(self, logits: Tensor) -> Tensor:
        """Suppress, in each frame, the classes whose confidence is under their threshold."""
        if not any(self.thresholds):
            return logits
        thresholds = logits.new_tensor([0.0, *self.thresholds])
        is_absent = class_confidence(logits) < thresholds  # batch × channels
        return torch.where(is_absent[..., None, None], logits[:, :1] - SUPPRESSED, logits)

    def clean_components(self, logits: Tensor, components: Tensor) -> Tensor:
        """Vote in each of the `foreground_components`, and drop the small ones."""
        background = logits[:, :1]
        foreground = logits[:, 1:]
        is_inside = components > 0  # batch × 1 × height × width
        # Upsampling mixes a cell with its neighbours, so those follow the component too.
        nearest = torch.where(is_inside, components, _neighbourhood_max(components))
        keep = nearest > 0
        if self.min_area:
            areas = _component_sums(is_inside.float(), components, nearest)
            keep = keep & (areas >= self.min_area * logits.shape[2] * logits.shape[3])
        if self.vote:
            votes = _component_sums(logits.softmax(1)[:, 1:], components, nearest)
            channels = torch.arange(foreground.shape[1], device=logits.device)[:, None, None]
            keep = keep & (channels == argmax_channels(votes)[:, None])
            foreground = foreground.amax(1, keepdim=True)
        foreground = torch.where(keep, foreground, background - SUPPRESSED)
        return torch.cat([background, foreground], 1)


def class_confidence(logits: Tensor) -> Tensor:
    """Return how sure the model is that each class is in each frame (batch × channels)."""
    probabilities = logits.softmax(1).flatten(2)  # batch × channels × cells
    cell_count = max(1, round(CONFIDENCE_AREA * probabilities.shape[2]))
    return probabilities.topk(cell_count, sorted=False).values.mean(2)


def foreground_components(logits: Tensor) -> Tensor:
    """Label the 8-connected components of predicted foreground (batch × 1 × height × width)."""
    return connected_components(logits[:, 1:].amax(1, keepdim=True) > logits[:, :1])


def connected_components(mask: Tensor) -> Tensor:
    """Label each cell of the mask with the highest cell number in its component, from 1.

    Cells outside the mask get 0. OpenCV would be quicker, but cannot be exported to ONNX.
    """
    height, width = mask.shape[2:]
    numbers = torch.arange(1, height * width + 1, device=mask.device).view(height, width)
    labels = numbers * mask
    is_exporting = torch.compiler.is_exporting()
    for _ in range(EXPORTED_LABELLING_ROUNDS if is_exporting else height * width):
        highest_nearby = _neighbourhood_max(labels) * mask
        if not is_exporting and torch.equal(highest_nearby, labels):
            break
        # A label names a cell. That cell takes the highest label that any of its followers sees,
        # and then every cell jumps along such pointers. So few rounds cross any distance.
        pointers = F.pad(highest_nearby.flatten(1), (1, 0))  # batch × (1 + cells)
        pointers = pointers.scatter_reduce(1, labels.flatten(1), highest_nearby.flatten(1), "amax")
        for _jump in range(3):
            pointers = pointers.gather(1, pointers)
        labels = pointers[:, 1:].reshape(mask.shape)
    return labels


def _neighbourhood_max(labels: Tensor) -> Tensor:
    """Return the highest label in each cell's 3×3 neighbourhood."""
    padded = F.pad(labels, (1, 1, 1, 1))
    rows = torch.maximum(torch.maximum(padded[..., :-2], padded[..., 1:-1]), padded[..., 2:])
    return torch.maximum(torch.maximum(rows[:, :, :-2], rows[:, :, 1:-1]), rows[:, :, 2:])


def _component_sums(values: Tensor, components: Tensor, read_at: Tensor) -> Tensor:
    """Sum the values over each component, and give each cell the sums of the one in `read_at`."""
    cells = values.flatten(2)  # batch × channels × cells
    zeros = F.pad(torch.zeros_like(cells), (1, 0))
    sums = zeros.scatter_add(2, components.flatten(2).expand_as(cells), cells)
    return sums.gather(2, read_at.flatten(2).expand_as(cells)).reshape(values.shape)
