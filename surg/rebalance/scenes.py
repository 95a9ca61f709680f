"""The base step's frames, as raw material for backgrounds."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from surg.continual.protocol import Step
from surg.data.frames import Frames, Pixels, Rows
from surg.rebalance.memory import across_videos


@dataclass(frozen=True)
class Scenes:
    """Only the base step's labels are known here, so instruments of later steps go unnoticed."""

    frames: Frames
    step: Step
    margin: float  # around each instrument, as a share of the frame's height

    def rows(self, rng: np.random.Generator) -> Rows:
        return across_videos(self.frames, self.step.training_rows(self.frames), rng)

    def read(self, rows: Rows) -> tuple[Pixels, NDArray[np.bool_]]:
        """Images, and the holes that cover their instruments and ignored pixels."""
        labelled = self.step.training_labels(self.frames.masks(rows)) > 0
        radius = round(self.margin * self.frames.size[0])
        holes = F.max_pool2d(torch.from_numpy(labelled).float(), 2 * radius + 1, 1, radius)
        return self.frames.images(rows), holes.bool().numpy()
