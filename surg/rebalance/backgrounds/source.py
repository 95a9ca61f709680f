"""What a background source is: some trainings, then a painter that uses their weights."""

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

Files = Mapping[str, Path]  # a training's name → the safetensors file of its result

# Frames and their holes → a background for each frame, or None where it gives none.
Paint = Callable[[Pixels, Holes, np.random.Generator], Sequence[Pixels | None]]


@dataclass(frozen=True)
class Trained:
    weights: Weights
    facts: dict[str, Any]  # JSON that rebuilds the network; `read_facts` gives it back
    curves: Curves
    sheet: Image.Image | None = None


class Training(Settings):
    """One cached stage. Its fields are its key, so they hold only what has an effect."""

    name: ClassVar[str]
    version: ClassVar[int] = 1  # raise it when the same fields give another result
    reads_holes: ClassVar[bool] = True  # otherwise every `inpaint.margin` shares it

    @abstractmethod
    def train(self, scenes: BaseFrames, earlier: Files, session: TrainingContext) -> Trained: ...


class Painter(Settings):
    """Makes the backgrounds. Its fields are part of the `inpaint` stage's key."""

    version: ClassVar[int] = 1
    needs_precision: ClassVar[bool] = False  # whether it runs a network

    @abstractmethod
    def load(self, trained: Files, session: TrainingContext) -> Paint: ...


class BackgroundSource(Settings):
    """Its fields are the recipe's section `inpaint.<name of the module>`."""

    def check_installed(self) -> None:
        """Raise UserError if the source needs a package that is not installed."""

    def trainings(self) -> list[Training]:
        """In order. Called while planning, so this is where a UserError belongs."""
        return []

    @abstractmethod
    def painter(self) -> Painter: ...


class UntrainedSource(BackgroundSource, Painter):
    """A source that is its own painter, and takes one frame at a time."""

    @abstractmethod
    def paint(self, image: Pixels, holes: Holes, rng: np.random.Generator) -> Pixels | None: ...

    def painter(self) -> Painter:
        return self

    def load(self, trained: Files, session: TrainingContext) -> Paint:
        return lambda images, holes, rng: [
            self.paint(image, hole, rng) for image, hole in zip(images, holes, strict=True)
        ]
