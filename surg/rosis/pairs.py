"""Training examples: a frame, augmented, with the prompts that it is asked."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field

from surg.data.store.dataset import IGNORE
from surg.data.store.frames import Frames, Pixels
from surg.errors import UserError
from surg.rosis.model.combine import QUADRANTS, quadrant_of
from surg.rosis.prompts import Kind, Texts
from surg.settings import Settings

NO_CLASS = -1
LEAST_SHARE_KEPT_BY_CROP = 0.5


class Sampling(Settings):
    balance: float = Field(0.5, ge=0, le=1)
    """A class is drawn in proportion to its frames to the power 1 − balance; 1 is evenly."""
    flip: bool = True
    """Mirror half of the frames."""
    crop: float = Field(0.7, ge=0.3, le=1)
    """The smallest random crop, as a share of each side; 1 is none."""
    empty_frames: bool = True
    """Also ask negatives of frames without instruments."""


class Example(NamedTuple):
    images: Pixels
    labels: Pixels
    prompts: NDArray[np.int64]  # places in `Pairs.texts`
    classes: NDArray[np.int64]  # the class that each prompt asks for
    positive: NDArray[np.bool_]


class Pairs:
    """A sample is a frame and a class that it shows.

    With negatives, each frame is asked two prompts, whatever their ratio: the two share the image
    encoder's first stage, and every update costs the same.
    """

    def __init__(
        self,
        frames: Frames,
        class_ids: Sequence[int],
        texts: Mapping[Kind, Texts],
        settings: Sampling,
        *,
        negative_ratio: float,
        every_kind: bool = False,
    ) -> None:
        """`every_kind` asks all kinds of prompt for the sample's class, and nothing else."""
        self._frames, self._settings, self._every_kind = frames, settings, every_kind
        self._class_ids, self._kinds = np.array(class_ids), list(texts)
        self._negative_share = negative_ratio / (1 + negative_ratio)
        self._rows = {kind: own.rows for kind, own in texts.items()}
        self.texts = list(dict.fromkeys(text for own in texts.values() for text in own.flat()))
        self._places = {text: place for place, text in enumerate(self.texts)}

        rows = frames.rows("train")
        shown = frames.present[rows][:, self._class_ids]
        if not frames.present[rows, 1:].any():
            raise UserError("No training frame shows an instrument at this data.size.")
        places, subjects = np.nonzero(shown)
        weights = shown.sum(0)[subjects] ** -float(settings.balance)
        self.samples = np.stack([rows[places], subjects], 1)
        if settings.empty_frames and negative_ratio:
            labelled = ~frames.unlabelled[frames.video[rows]][:, self._class_ids]
            empty = rows[~shown.any(1) & labelled.any(1)]
            blanks = np.stack([empty, np.full_like(empty, NO_CLASS)], 1)
            self.samples = np.concatenate([self.samples, blanks])
            weights = np.append(weights, np.full(len(empty), weights.mean()))
        self.weights = weights / weights.sum() if settings.balance else None

    def example(self, index: int, rng: np.random.Generator) -> Example:
        row, subject = self.samples[index]
        image, labels = self._augmented(row, subject, rng)
        shown = np.bincount(labels.ravel(), minlength=IGNORE + 1)[self._class_ids] > 0
        if self._every_kind:
            subjects, kinds = [subject] * len(self._kinds), self._kinds
        else:
            unlabelled = self._frames.unlabelled[self._frames.video[row], self._class_ids]
            subjects = self._subjects(subject, shown, ~shown & ~unlabelled, rng)
            kinds = [self._kinds[rng.integers(len(self._kinds))] for _ in subjects]
        prompts = []
        for asked, kind in zip(subjects, kinds, strict=True):
            column = 0
            if kind == "location" and shown[asked]:
                column = quadrant_of(labels == self._class_ids[asked])
            elif kind == "location":
                column = int(rng.integers(len(QUADRANTS)))
            prompts.append(self._places[self._rows[kind][asked][column]])
        return Example(image, labels, np.array(prompts), self._class_ids[subjects], shown[subjects])

    def _subjects(
        self,
        subject: int,
        shown: NDArray[np.bool_],
        absent: NDArray[np.bool_],
        rng: np.random.Generator,
    ) -> list[int]:
        if not self._negative_share:
            return [subject]
        negatives = int(2 * self._negative_share + rng.random()) if absent.any() else 0
        if subject == NO_CLASS:
            negatives = 2
        others = [other for other in rng.permutation(np.flatnonzero(shown)) if other != subject]
        positives = [subject, *others, subject][: 2 - negatives]
        return [*positives, *np.resize(rng.permutation(np.flatnonzero(absent)), negatives)]

    def _augmented(self, row: int, subject: int, rng: np.random.Generator) -> tuple[Pixels, Pixels]:
        rows = np.array([row])
        image, labels = self._frames.images(rows)[0], self._frames.masks(rows)[0]
        if self._settings.crop < 1:
            size, scale = np.array(labels.shape[::-1]), rng.uniform(self._settings.crop, 1)
            corner = rng.random(2) * (1 - scale) * size
            box = (*corner, *(corner + scale * size))
            cropped = _zoom(labels, box, Image.Resampling.NEAREST)
            wanted = 0 if subject == NO_CLASS else self._class_ids[subject]
            kept = (cropped == wanted).sum() * scale**2
            if kept >= LEAST_SHARE_KEPT_BY_CROP * (labels == wanted).sum():
                image, labels = _zoom(image, box, Image.Resampling.BILINEAR), cropped
        if self._settings.flip and rng.random() < 0.5:
            image, labels = image[:, ::-1], labels[:, ::-1]
        return image, labels


def _zoom(pixels: Pixels, box: tuple[float, ...], resampling: Image.Resampling) -> Pixels:
    picture = Image.fromarray(pixels)
    return np.asarray(picture.resize(picture.size, resampling, box))  # type: ignore[arg-type]
