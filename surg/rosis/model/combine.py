"""Combining the outputs of a frame's prompts into one label map.

The first pass prompts every class, by name or description, and decides which are present. The
second pass prompts each of those again, with the quadrant in which its mask lies.
"""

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
NO_QUADRANT = -1

# Takes classes (as rows of the first pass) and a quadrant for each, and returns the outputs of
# their location prompts.
SecondPass = Callable[[Tensor, Tensor], PromptOutput]


@dataclass(frozen=True, kw_only=True)
class CombineRule:
    """The probability thresholds of the two passes."""

    threshold: float = 0.5  # a class is found if its mean existence probability reaches this
    location_threshold: float = 0.5  # the same for using the mask of its location prompt
    mask_threshold: float = 0.5  # a pixel is foreground if its probability exceeds this


class ClassDecisions(NamedTuple):
    """What the two passes decided about a frame. Each field has a row per class."""

    found: Tensor
    quadrant: Tensor  # of the location prompt whose mask is used, or `NO_QUADRANT`
    location_mask: Tensor  # that prompt's mask logits


class FramePrediction(NamedTuple):
    """A frame's result, before the classes compete for its pixels."""

    class_maps: Tensor  # classes × H × W foreground probabilities; 0 unless the class is found
    found: Tensor  # a boolean per class


def centroid_quadrant(mask: NDArray[np.bool_]) -> int:
    """Return the index in `QUADRANTS` of a mask's centroid. Ties go right and down."""
    if not mask.any():
        return NO_QUADRANT
    right = _centroid_in_second_half(mask.sum(0))
    bottom = _centroid_in_second_half(mask.sum(1))
    return int(right) + 2 * int(bottom)


def _centroid_in_second_half(pixel_counts: NDArray[np.int64]) -> bool:
    # Twice each pixel's distance from the middle is an integer, so a tie is exact.
    distances = 2 * np.arange(len(pixel_counts)) + 1 - len(pixel_counts)
    return bool(pixel_counts @ distances >= 0)


def mask_probabilities(logits: Tensor, size: tuple[int, ...]) -> Tensor:
    """Turn classes × prompts × H/4 × W/4 logits into foreground probabilities at `size`."""
    return resize(logits.float(), size).sigmoid()


def average_prompts(output: PromptOutput, size: tuple[int, ...]) -> Tensor:
    """Average each class's mask probabilities over its prompts: classes × H × W.

    The prompts weigh the same, unless the network has learned mixing weights.
    """
    weights = output.mixing.softmax(1)[..., None, None]
    return (mask_probabilities(output.mask, size) * weights).sum(1)


def decide_classes(
    first_pass: PromptOutput,
    second_pass: SecondPass | None,
    rule: CombineRule,
    size: tuple[int, ...],
) -> ClassDecisions:
    """Decide which classes are present, and run the second pass on them if there is one.

    `first_pass` is classes × prompts, and `size` is the network's input size.
    """
    found = first_pass.existence.sigmoid().mean(1) >= rule.threshold
    quadrant = torch.full(found.shape, NO_QUADRANT)
    location_mask = torch.zeros_like(first_pass.mask[:, 0])
    if second_pass is None or not found.any():
        return ClassDecisions(found, quadrant, location_mask)

    found_outputs = first_pass.map(lambda logits: logits[found])
    masks = average_prompts(found_outputs, size) > rule.mask_threshold
    quadrant[found] = torch.tensor([centroid_quadrant(mask) for mask in masks.numpy()])
    prompted_again = (quadrant != NO_QUADRANT).nonzero()[:, 0]
    if len(prompted_again):
        output = second_pass(prompted_again, quadrant[prompted_again])
        location_mask[prompted_again] = output.mask
        rejected = output.existence.sigmoid() < rule.location_threshold
        quadrant[prompted_again[rejected]] = NO_QUADRANT
    return ClassDecisions(found, quadrant, location_mask)


def combine_passes(
    first_pass: PromptOutput, decisions: ClassDecisions, size: tuple[int, ...]
) -> FramePrediction:
    """Average each found class's masks from both passes, at `size`."""
    maps = average_prompts(first_pass, size)
    prompt_count = first_pass.mask.shape[1]
    refined = decisions.quadrant != NO_QUADRANT
    if refined.any():
        location_maps = mask_probabilities(decisions.location_mask[refined, None], size)[:, 0]
        maps[refined] = (prompt_count * maps[refined] + location_maps) / (prompt_count + 1)
    return FramePrediction(maps * decisions.found[:, None, None], decisions.found)


def label_map(
    class_maps: Tensor, class_ids: Sequence[int], threshold: float, size: tuple[int, ...]
) -> NDArray[np.uint8]:
    """Return each pixel's likeliest class at `size`, or background if none exceeds the threshold.

    `class_ids` must ascend. The lowest wins a tie.
    """
    labels = np.zeros(size, np.uint8)
    best = np.full(size, threshold, np.float32)
    for class_id, class_map in zip(class_ids, class_maps, strict=True):
        if class_map.max() > threshold:  # resizing cannot raise the maximum
            resized = resize(class_map[None, None], size)[0, 0].numpy()
            np.putmask(labels, resized > best, class_id)
            np.maximum(best, resized, out=best)
    return labels
