"""Mean features of instrument regions in real frames: the embeddings that CDL should separate.

A region is all the pixels of one class in one frame.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from surg.data.store.frames import Frames
from surg.rebalance.memory import shuffle_across_videos

REGIONS_PER_CLASS = 40


def choose_regions(frames: Frames, split: str, class_ids: Sequence[int]) -> NDArray[np.bool_]:
    """Choose a fixed sample of each class's regions, spread over the videos.

    Returns a frames × classes mask.
    """
    # One order for all classes, so that they share frames and the backbone runs on fewer.
    rows = shuffle_across_videos(frames, frames.rows(split), np.random.default_rng(0))
    chosen = np.zeros_like(frames.present)
    for class_id in class_ids:
        rows_with_class = rows[frames.present[rows, class_id]]
        chosen[rows_with_class[:REGIONS_PER_CLASS], class_id] = True
    return chosen


def region_features(features: Tensor, masks: Tensor, chosen: Tensor) -> Tensor:
    """Return each chosen region's mean feature, scaled to unit length, as regions × channels.

    `features` is frames × channels × height × width, and `masks` holds the frames' label maps.
    `chosen` is a frames × classes mask, which is read in row-major order.
    """
    frame_indices, class_ids = torch.nonzero(chosen, as_tuple=True)
    regions = (masks[frame_indices] == class_ids[:, None, None]).float()
    coverage = F.adaptive_avg_pool2d(regions, (features.shape[2], features.shape[3]))
    pooled = torch.einsum("nchw,nhw->nc", features[frame_indices], coverage)
    return F.normalize(pooled, dim=1)
