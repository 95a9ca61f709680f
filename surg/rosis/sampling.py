"""Drawing training examples: an augmented frame, with positive and negative prompts."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field

from surg.data.store.dataset import IGNORE
from surg.data.store.frames import Frames, Pixels
from surg.errors import UserError
from surg.rosis.model.combine import QUADRANTS, centroid_quadrant
from surg.rosis.prompts import ClassPrompts, PromptKind
from surg.settings import Settings

NO_CLASS = -1  # the class of a sample whose frame shows none
PROMPTS_PER_FRAME = 2  # when training with negatives
MIN_AREA_AFTER_CROP = 0.5  # a crop is skipped if it leaves less of the sample's class


class PromptSampling(Settings):
    balance: float = Field(0.5, ge=0, le=1)
    """A class is drawn in proportion to its frames to the power 1 − balance; 1 is uniform."""
    flip: bool = True
    """Flip half of the frames horizontally."""
    crop: float = Field(0.7, ge=0.3, le=1)
    """The smallest random crop, as a fraction of each side; 1 turns cropping off."""
    empty_frames: bool = True
    """Also train on frames without instruments, with negative prompts."""


class PromptExample(NamedTuple):
    """One frame with its prompts. The field names are the keys of a batch."""

    images: Pixels  # H × W × 3
    labels: Pixels  # H × W
    prompts: NDArray[np.int64]  # indices into `PromptDataset.texts`
    classes: NDArray[np.int64]  # each prompt's class id
    positive: NDArray[np.bool_]  # whether each prompt's class is in the frame


class PromptDataset:
    """The training samples, each of which is a frame and a class that it shows.

    With negatives, every frame gets two prompts, whatever `negative_ratio` is. The two share the
    image encoder's first stage, and every update costs the same. With `all_kinds`, a frame instead
    gets one prompt of each kind, all for the sample's class.

    A class index is a position in `class_ids`.

    Attributes:
        texts: Every distinct prompt.
        samples: Samples × (frame row, class index).
        weights: Each sample's probability, or None if they are all equal.
    """

    def __init__(
        self,
        frames: Frames,
        class_ids: Sequence[int],
        prompts: Mapping[PromptKind, ClassPrompts],
        settings: PromptSampling,
        *,
        negative_ratio: float,
        all_kinds: bool = False,
    ) -> None:
        self._frames = frames
        self._class_ids = np.array(class_ids)
        self._prompts = prompts
        self._kinds = list(prompts)
        self._settings = settings
        self._negative_fraction = negative_ratio / (1 + negative_ratio)
        self._all_kinds = all_kinds
        self.texts = list(dict.fromkeys(text for kind in prompts for text in prompts[kind].flat()))
        self._text_indices = {text: index for index, text in enumerate(self.texts)}
        self.samples, weights = self._list_samples()
        self.weights = weights / weights.sum() if settings.balance else None

    def example(self, index: int, rng: np.random.Generator) -> PromptExample:
        """Augment a sample's frame, and draw its prompts."""
        row, sample_class = self.samples[index]
        image, labels = self._augmented_frame(row, sample_class, rng)
        present = np.bincount(labels.ravel(), minlength=IGNORE + 1)[self._class_ids] > 0
        if self._all_kinds:
            kinds = self._kinds
            classes = [sample_class] * len(kinds)
        else:
            # A class that this video does not label may be in view, so it cannot be a negative.
            unlabelled = self._frames.unlabelled[self._frames.video[row], self._class_ids]
            classes = self._draw_classes(sample_class, present, ~present & ~unlabelled, rng)
            kinds = [self._kinds[rng.integers(len(self._kinds))] for _ in classes]

        prompts = []
        for class_index, kind in zip(classes, kinds, strict=True):
            if kind != "location":
                column = 0
            elif present[class_index]:
                column = centroid_quadrant(labels == self._class_ids[class_index])
            else:
                column = int(rng.integers(len(QUADRANTS)))
            text = self._prompts[kind].rows[class_index][column]
            prompts.append(self._text_indices[text])
        class_ids = self._class_ids[classes]
        return PromptExample(image, labels, np.array(prompts), class_ids, present[classes])

    def _list_samples(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Return the samples, and their weights before normalisation."""
        frames = self._frames
        rows = frames.rows("train")
        if not frames.present[rows, 1:].any():
            raise UserError("No training frame shows an instrument at this data.size.")
        present = frames.present[rows][:, self._class_ids]  # frames × classes
        frame_indices, class_indices = np.nonzero(present)
        samples = np.stack([rows[frame_indices], class_indices], 1)
        frames_per_class = present.sum(0)
        weights = frames_per_class[class_indices] ** -float(self._settings.balance)

        if self._settings.empty_frames and self._negative_fraction:
            labelled = ~frames.unlabelled[frames.video[rows]][:, self._class_ids]
            empty_rows = rows[~present.any(1) & labelled.any(1)]
            empty_samples = np.stack([empty_rows, np.full_like(empty_rows, NO_CLASS)], 1)
            samples = np.concatenate([samples, empty_samples])
            weights = np.append(weights, np.full(len(empty_rows), weights.mean()))
        return samples, weights

    def _draw_classes(
        self,
        sample_class: int,
        present: NDArray[np.bool_],
        absent: NDArray[np.bool_],
        rng: np.random.Generator,
    ) -> list[int]:
        """Return the class index of each of a frame's prompts, positives first."""
        if not self._negative_fraction:
            return [sample_class]
        negative_count = 0
        if absent.any():  # rounded at random, so that the ratio holds on average
            negative_count = int(PROMPTS_PER_FRAME * self._negative_fraction + rng.random())
        if sample_class == NO_CLASS:
            negative_count = PROMPTS_PER_FRAME

        # A class repeats if the frame has too few present or absent ones.
        shuffled_present: list[int] = rng.permutation(np.flatnonzero(present)).tolist()
        others = [index for index in shuffled_present if index != sample_class]
        positives = [sample_class, *others, sample_class][: PROMPTS_PER_FRAME - negative_count]
        negatives = np.resize(rng.permutation(np.flatnonzero(absent)), negative_count)
        return [*positives, *negatives.tolist()]

    def _augmented_frame(
        self, row: int, sample_class: int, rng: np.random.Generator
    ) -> tuple[Pixels, Pixels]:
        """Return a frame's image and labels, after a random crop and flip."""
        rows = np.array([row])
        image = self._frames.images(rows)[0]
        labels = self._frames.masks(rows)[0]
        if self._settings.crop < 1:
            size = np.array(labels.shape[::-1])  # width, height
            scale = rng.uniform(self._settings.crop, 1)
            corner = rng.random(2) * (1 - scale) * size
            box = (*corner, *(corner + scale * size))
            cropped_labels = _resized_crop(labels, box, Image.Resampling.NEAREST)
            class_id = 0 if sample_class == NO_CLASS else self._class_ids[sample_class]
            area_left = (cropped_labels == class_id).sum() * scale**2
            if area_left >= MIN_AREA_AFTER_CROP * (labels == class_id).sum():
                image = _resized_crop(image, box, Image.Resampling.BILINEAR)
                labels = cropped_labels
        if self._settings.flip and rng.random() < 0.5:
            image, labels = image[:, ::-1], labels[:, ::-1]
        return image, labels


def _resized_crop(pixels: Pixels, box: tuple[float, ...], resampling: Image.Resampling) -> Pixels:
    """Enlarge a box (left, top, right, bottom) of an image to the whole image's size."""
    picture = Image.fromarray(pixels)
    return np.asarray(picture.resize(picture.size, resampling, box))  # type: ignore[arg-type]
