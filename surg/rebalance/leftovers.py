"""Finds the instruments that backgrounds still show, so that rebalancing can ignore them.

Backgrounds come from the base step, whose labels miss the instruments of later steps. Trained on
those as background, a strong model learns that only pasted instruments count.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from surg.data.store.dataset import IGNORE
from surg.rebalance.base_frames import dilate
from surg.rebalance.compose import Placements, warp_images

MIN_BACKGROUND_PROBABILITY = 0.9
MAX_SHARE = 0.25  # of an image, so that an unsure model leaves some background to learn from
MARGIN = 0.035  # around each find, as a share of the height


def find_leftovers(coarse_logits: Tensor, labels: Tensor | None = None) -> Tensor:
    """Return masks (images × height × width) of where the logits are not clearly background.

    Replay's frames have `labels`. A labelled instrument is no leftover, and keeps its edge.
    """
    background = coarse_logits.softmax(1)[:, 0]
    least = background.flatten(1).quantile(MAX_SHARE, dim=1).clamp(max=MIN_BACKGROUND_PROBABILITY)
    is_doubtful = (background < least[:, None, None]).cpu().numpy()
    is_known = np.zeros_like(is_doubtful)
    if labels is not None:
        shrunken = F.interpolate(labels[:, None], background.shape[1:], mode="nearest-exact")
        is_known = dilate(shrunken[:, 0].numpy() > 0, MARGIN)
    return torch.from_numpy(dilate(is_doubtful & ~is_known, MARGIN) & ~is_known)


def ignore_leftovers(labels: Tensor, leftovers: Tensor, placements: Placements) -> Tensor:
    """Return the composites' labels, with IGNORE where background shows one of the `leftovers`."""
    masks = leftovers[placements.background][:, None].byte()  # samples × 1 × height × width
    masks = F.interpolate(masks, labels.shape[1:], mode="nearest-exact").permute(0, 2, 3, 1)
    warped = warp_images(masks, placements.background_warp, "reflection", "nearest")
    is_leftover = (warped[:, 0] > 0).to(labels.device)
    return labels.masked_fill(is_leftover & (labels == 0), IGNORE)
