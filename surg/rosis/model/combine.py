"""The two-pass rule, and the merge of its class maps into one label map. All for a single frame."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .layers import resize
from .network import PromptOutput

QUADRANTS = (("left", "top"), ("right", "top"), ("left", "bottom"), ("right", "bottom"))
NOWHERE = -1

# Classes (as rows of the first pass) and a quadrant for each → the answers to their prompts.
Locate = Callable[[Tensor, Tensor], PromptOutput]


@dataclass(frozen=True, kw_only=True)
class Rule:
    threshold: float = 0.5  # the least mean existence probability of a class that is found
    location_threshold: float = 0.5  # the least existence probability of a second pass that counts
    mask_threshold: float = 0.5  # a pixel's probability must exceed it


class Decision(NamedTuple):
    """A row per class."""

    found: Tensor
    quadrant: Tensor  # of the location prompt that counts, or `NOWHERE`
    located: Tensor  # that prompt's mask logits


def quadrant_of(mask: NDArray[np.bool_]) -> int:
    """The place in `QUADRANTS` of the mask's centroid. Ties go right and down."""
    if not mask.any():
        return NOWHERE
    # In whole numbers, so that a tie is exact.
    right, bottom = (
        (counts @ (2 * np.arange(len(counts)) + 1 - len(counts))) >= 0
        for counts in (mask.sum(0), mask.sum(1))
    )
    return int(right) + 2 * int(bottom)


def probabilities(logits: Tensor, size: tuple[int, ...]) -> Tensor:
    """Classes × prompts × stride-4 logits → foreground probabilities at the network's size."""
    return resize(logits.float(), size).sigmoid()


def mixed_maps(first: PromptOutput, size: tuple[int, ...]) -> Tensor:
    """The mean over each class's prompts, weighted only if the network has learned to."""
    weights = first.trust.softmax(1)[..., None, None]
    return (probabilities(first.mask, size) * weights).sum(1)


def decide(
    first: PromptOutput, locate: Locate | None, rule: Rule, size: tuple[int, ...]
) -> Decision:
    """`first` is classes × prompts. Without `locate`, there is no second pass."""
    found = first.existence.sigmoid().mean(1) >= rule.threshold
    quadrant = torch.full(found.shape, NOWHERE)
    located = torch.zeros_like(first.mask[:, 0])
    if locate is not None and found.any():
        masks = mixed_maps(first.each(lambda part: part[found]), size) > rule.mask_threshold
        quadrant[found] = torch.tensor([quadrant_of(mask) for mask in masks.numpy()])
        if len(asked := (quadrant != NOWHERE).nonzero()[:, 0]):
            second = locate(asked, quadrant[asked])
            located[asked] = second.mask
            quadrant[asked[second.existence.sigmoid() < rule.location_threshold]] = NOWHERE
    return Decision(found, quadrant, located)


def class_maps(first: PromptOutput, decision: Decision, size: tuple[int, ...]) -> Tensor:
    """Classes × height × width: each class's foreground probability."""
    maps, prompts = mixed_maps(first, size), first.mask.shape[1]
    if (refined := decision.quadrant != NOWHERE).any():
        second = probabilities(decision.located[refined, None], size)[:, 0]
        maps[refined] = (prompts * maps[refined] + second) / (prompts + 1)
    return maps * decision.found[:, None, None]


def label_map(
    maps: Tensor, class_ids: Sequence[int], threshold: float, size: tuple[int, ...]
) -> NDArray[np.uint8]:
    """The likeliest class at `size`, or background where none exceeds the threshold.

    `class_ids` ascend, and the lowest wins a tie.
    """
    labels, best = np.zeros(size, np.uint8), np.full(size, threshold, np.float32)
    for class_id, small in zip(class_ids, maps, strict=True):
        if small.max() > threshold:  # resizing cannot raise the maximum
            large = resize(small[None, None], size)[0, 0].numpy()
            np.putmask(labels, large > best, class_id)
            np.maximum(best, large, out=best)
    return labels
