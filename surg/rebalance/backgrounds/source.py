"""The base classes of a background source. `docs/backgrounds.md` shows how to add one.

A source has any number of `Training`s, then a `Painter`, which uses their weights to turn frames
into backgrounds. One that needs no training only has to subclass `UntrainedSource`.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from surg.data.store.frames import Pixels
from surg.engine.entry import Curves
from surg.models.weights import Weights
from surg.rebalance.base_frames import BaseFrames, Holes
from surg.settings import Settings
from surg.training.learner import TrainingContext

Files = Mapping[str, Path]  # the safetensors file of each finished training, by its name

# Takes a batch of images (frames × height × width × RGB, uint8) and their holes. Returns a
# background of the same size for each frame, or None to skip the frame.
Paint = Callable[[Pixels, Holes, np.random.Generator], Sequence[Pixels | None]]


@dataclass(frozen=True)
class Trained:
    """The result of a training."""

    weights: Weights
    facts: dict[str, Any]  # JSON metadata to save with the weights; `read_metadata` returns it
    curves: Curves  # loss curves, as `fit` returns them
    sheet: Image.Image | None = None  # a picture for MLflow to show


class Training(Settings):
    """One training of a source, which runs as a cached stage.

    Its fields are part of the cache key, so leave out any setting that has no effect on it.
    """

    name: ClassVar[str]  # the stage is called `inpaint-<name>`
    version: ClassVar[int] = 1  # raise it when a release gives another result for the same fields
    reads_holes: ClassVar[bool] = True  # if False, changing `inpaint.margin` does not retrain it

    @abstractmethod
    def train(self, base_frames: BaseFrames, earlier: Files, context: TrainingContext) -> Trained:
        """Train on the base step's frames. `earlier` has the results of the previous trainings."""


class Painter(Settings):
    """Turns frames into backgrounds. Its fields are part of the `inpaint` stage's cache key."""

    version: ClassVar[int] = 1
    needs_precision: ClassVar[bool] = False  # True if it runs a network in `context.precision`

    @abstractmethod
    def load(self, trained: Files, context: TrainingContext) -> Paint:
        """Load the trainings' weights, and return a function that paints a batch of frames."""


class BackgroundSource(Settings):
    """A way to make backgrounds. Its fields are the settings under `inpaint.<module name>`."""

    def check_installed(self) -> None:
        """Raise UserError if the source needs a package that is not installed."""

    def trainings(self) -> list[Training]:
        """Return the trainings to run, in order.

        This is called before any stage runs, so raise UserError here for bad settings.
        """
        return []

    @abstractmethod
    def painter(self) -> Painter:
        """Return the painter, with only the settings that affect painting."""


class UntrainedSource(BackgroundSource, Painter):
    """A source that needs no training, and paints one frame at a time."""

    @abstractmethod
    def paint(self, image: Pixels, holes: Holes, rng: np.random.Generator) -> Pixels | None:
        """Return a background like `image` (height × width × RGB, uint8), or None to skip it.

        `holes` (height × width) marks the pixels to remove. Do not change `image` in place.
        """

    def painter(self) -> Painter:
        return self

    def load(self, trained: Files, context: TrainingContext) -> Paint:
        def paint_batch(
            images: Pixels, holes: Holes, rng: np.random.Generator
        ) -> list[Pixels | None]:
            return [self.paint(image, mask, rng) for image, mask in zip(images, holes, strict=True)]

        return paint_batch
