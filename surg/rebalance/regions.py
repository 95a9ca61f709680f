"""Mean features of labelled instruments: on real frames, the vectors that CDL shapes."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from surg.data.store.frames import Frames, Rows
from surg.rebalance.memory import across_videos

REGIONS_PER_CLASS = 40


def choose_regions(frames: Frames, split: str, class_ids: Sequence[int]) -> NDArray[np.bool_]:
    """Frames × classes: a fixed sample of each class, spread over the videos."""
    rows, chosen = frames.rows(split), np.zeros_like(frames.present)
    # One order for all classes, so that they share frames and the backbone runs on fewer.
    ordered: Rows = across_videos(frames, rows, np.random.default_rng(0))
    for class_id in class_ids:
        chosen[ordered[frames.present[ordered, class_id]][:REGIONS_PER_CLASS], class_id] = True
    return chosen


def region_features(features: Tensor, masks: Tensor, chosen: Tensor) -> Tensor:
    """A unit vector for each true cell of `chosen` (frames × classes), in row-major order."""
    frame, class_id = torch.nonzero(chosen, as_tuple=True)
    regions = (masks[frame] == class_id[:, None, None]).float()
    coverage = F.adaptive_avg_pool2d(regions, (features.shape[2], features.shape[3]))
    return F.normalize(torch.einsum("nchw,nhw->nc", features[frame], coverage), dim=1)
