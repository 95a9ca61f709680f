"""The memory of past steps: instrument cut-outs, and how common each class was."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Annotated, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from surg.continual.protocol import Step
from surg.data.store.frames import Frames, Pixels, Rows
from surg.errors import UserError
from surg.models.weights import Weights
from surg.settings import AddedLater, Settings

OPAQUE = 255  # the alpha of an instrument's pixels
CANDIDATES_PER_CUTOUT = 8  # for `choice="diverse"`
THUMBNAIL_SIZE = (8, 8)


class CutoutSettings(Settings):
    per_class: int = Field(10, ge=1, le=1000)
    """The maximum number of cut-outs stored for each class."""
    min_area: float = Field(0.002, ge=0, le=1)
    """The smallest usable cut-out, as a share of the frame."""
    choice: Literal["random", "diverse"] = "random"
    """`random` spreads the cut-outs over the videos. `diverse` picks those that best cover the
    class's appearances and positions."""
    features: Annotated[bool, AddedLater] = False
    """With a frozen encoder, store each cut-out's features too, and paste those when blending."""


@dataclass(frozen=True)
class CutoutCells:
    """The cells of one feature map that lie in the cut-outs, or next to them."""

    is_stored: Tensor  # cut-outs × height × width
    vectors: Tensor  # stored cells × channels, in the order of `is_stored`

    @classmethod
    def cut_out(cls, feature_map: Tensor, covered: Tensor) -> Self:
        """Cut one mask (height × width) out of its frame's map (1 × channels × height × width)."""
        is_touched = F.adaptive_max_pool2d(covered[None].float(), feature_map.shape[2:])
        is_stored = F.max_pool2d(is_touched, kernel_size=3, stride=1, padding=1) > 0
        return cls(is_stored, feature_map.permute(0, 2, 3, 1)[is_stored])

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        is_stored = torch.cat([part.is_stored for part in parts])
        return cls(is_stored, torch.cat([part.vectors for part in parts]))


@dataclass(frozen=True)
class Cutouts:
    """Instruments cut out of frames. They stay packed, since their canvases take gigabytes."""

    masks: Tensor  # cut-outs × height × bytes, with a bit for each pixel of the frame
    width: int  # of the frame
    colours: Tensor  # the pixels within all masks × RGB
    class_ids: Tensor  # cut-outs
    lighting: Tensor  # cut-outs × RGB: the mean colour of the frame that each came from
    cells: Sequence[CutoutCells] = ()  # for each of a frozen encoder's maps, with `features`

    @classmethod
    def pack(
        cls, pixels: Tensor, class_ids: Tensor, lighting: Tensor, cells: Sequence[CutoutCells] = ()
    ) -> Self:
        """Build from canvases, as `unpack` returns them."""
        covered = pixels[..., 3] > 0
        masks = torch.from_numpy(np.packbits(covered.numpy(), axis=2))
        return cls(masks, covered.shape[2], pixels[covered][:, :3], class_ids, lighting, cells)

    def unpack(self, indices: Sequence[int]) -> Tensor:
        """Return these cut-outs in place on transparent canvases (… × height × width × RGBA)."""
        bits = np.unpackbits(self.masks[list(indices)].numpy(), axis=2, count=self.width)
        covered = torch.from_numpy(bits).bool()
        colours = torch.cat([self._colours_by_cutout[index] for index in indices])
        pixels = torch.zeros(*covered.shape, 4, dtype=torch.uint8)
        pixels[covered] = F.pad(colours, (0, 1), value=OPAQUE)
        return pixels

    @cached_property
    def _colours_by_cutout(self) -> Sequence[Tensor]:
        pixel_counts = np.bitwise_count(self.masks.numpy()).sum((1, 2))
        return self.colours.split(pixel_counts.tolist())

    def tensors(self) -> Weights:
        tensors = {
            "masks": self.masks,
            "width": torch.tensor(self.width),
            "colours": self.colours,
            "class_ids": self.class_ids,
            "lighting": self.lighting,
        }
        for index, cells in enumerate(self.cells):
            tensors |= {f"is_stored/{index}": cells.is_stored, f"vectors/{index}": cells.vectors}
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Weights) -> Self:
        map_count = sum(name.startswith("vectors/") for name in tensors)
        return cls(
            masks=tensors["masks"],
            width=int(tensors["width"]),
            colours=tensors["colours"],
            class_ids=tensors["class_ids"],
            lighting=tensors["lighting"],
            cells=[
                CutoutCells(tensors[f"is_stored/{index}"], tensors[f"vectors/{index}"])
                for index in range(map_count)
            ],
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        cells_by_map = zip(*(part.cells for part in parts), strict=True)
        return cls(
            masks=torch.cat([part.masks for part in parts]),
            width=parts[0].width,
            colours=torch.cat([part.colours for part in parts]),
            class_ids=torch.cat([part.class_ids for part in parts]),
            lighting=torch.cat([part.lighting for part in parts]),
            cells=[CutoutCells.concatenate(cells) for cells in cells_by_map],
        )


def collect_cutouts(
    frames: Frames,
    steps: Sequence[Step],
    settings: CutoutSettings,
    seed: int,
    stored_maps: Callable[[Rows], list[Tensor]] | None = None,
) -> Cutouts:
    """Cut out instruments of each class, from the training frames of the step that labels it.

    With `stored_maps`, which gives a frozen encoder's features, their cells are cut out too.
    """

    def collect(row: Rows, class_id: int) -> Cutouts:
        pixels = torch.from_numpy(_cut_out(frames, row, class_id))
        lighting = torch.from_numpy(frames.images(row)[0].mean((0, 1), dtype=np.float32))
        maps = stored_maps(row) if stored_maps else []
        cells = [CutoutCells.cut_out(feature_map, pixels[..., 3] > 0) for feature_map in maps]
        return Cutouts.pack(pixels[None], torch.tensor([class_id]), lighting[None], cells)

    # Joined class by class, since malloc would not give back thousands of small tensors.
    by_class = []
    for class_id, rows in rows_by_class(frames, steps, seed).items():
        chosen = _choose_rows(frames, rows, class_id, settings)
        by_class.append(Cutouts.concatenate([collect(row, class_id) for row in chosen]))
    return Cutouts.concatenate(by_class)


def class_shares(frames: Frames, steps: Sequence[Step]) -> list[float]:
    """Return each channel's share of the training pixels, counted at the step that labels it."""
    channel_count = len(steps[-1].channels)
    counts = np.zeros(channel_count)
    for step in steps:
        for row in step.training_rows(frames)[:, None]:
            labels = step.training_labels(frames.masks(row))
            counts += np.bincount(labels.ravel(), minlength=channel_count)[:channel_count]
    all_rows = np.unique(np.concatenate([step.training_rows(frames) for step in steps]))
    height, width = frames.size
    total = len(all_rows) * height * width
    # A step's background includes the instruments of other steps, so its own count is too high.
    counts[0] = total - counts[1:].sum()
    return [float(count / total) for count in counts]


def rows_by_class(frames: Frames, steps: Sequence[Step], seed: int) -> dict[int, Rows]:
    """Return the training frames that contain each class, shuffled across videos, by class id."""
    by_class = {}
    for step in steps:
        rows = step.training_rows(frames)
        for class_id in step.new:
            rows_with_class = rows[frames.present[rows, class_id]]
            rng = np.random.default_rng([seed, class_id])
            by_class[class_id] = shuffle_across_videos(frames, rows_with_class, rng)
    return by_class


def shuffle_across_videos(frames: Frames, rows: Rows, rng: np.random.Generator) -> Rows:
    """Return the rows in a random order that visits every video before it repeats one."""
    shuffled = rng.permutation(rows)
    rank_in_video = np.zeros(len(shuffled), np.int64)
    for video in np.unique(frames.video[shuffled]):
        in_video = frames.video[shuffled] == video
        rank_in_video[in_video] = np.arange(in_video.sum())
    return shuffled[np.argsort(rank_in_video, kind="stable")]


def most_representative(descriptors: Tensor, count: int) -> list[int]:
    """Greedily choose `count` rows that minimise the total distance to the nearest chosen row.

    Choosing rows that lie far apart instead would collect the mislabelled ones.
    """
    distances = torch.cdist(descriptors, descriptors)
    to_nearest_chosen = distances.max().expand(len(descriptors))
    chosen: list[int] = []
    for _ in range(min(count, len(descriptors))):
        total_if_chosen = torch.minimum(distances, to_nearest_chosen).sum(1)
        total_if_chosen[chosen] = torch.inf
        best = int(total_if_chosen.argmin())
        chosen.append(best)
        to_nearest_chosen = torch.minimum(to_nearest_chosen, distances[best])
    return chosen


def _choose_rows(frames: Frames, rows: Rows, class_id: int, settings: CutoutSettings) -> list[Rows]:
    """Return the frames to cut a class out of, each as an array of one row."""

    def is_large_enough(row: Rows) -> bool:
        area = (frames.masks(row) == class_id).mean()
        return bool(area >= settings.min_area)

    diverse = settings.choice == "diverse"
    candidate_count = settings.per_class * (CANDIDATES_PER_CUTOUT if diverse else 1)
    candidates = list(islice(filter(is_large_enough, rows[:, None]), candidate_count))
    if not candidates:
        raise UserError(
            f"'{frames.classes[class_id]}' has no usable cut-out: it never covers "
            f"{settings.min_area:.2%} of a training frame. Lower memory.min_area."
        )
    if not diverse:
        return candidates
    thumbnails = torch.stack([_thumbnail(_cut_out(frames, row, class_id)) for row in candidates])
    return [candidates[index] for index in most_representative(thumbnails, settings.per_class)]


def _cut_out(frames: Frames, row: Rows, class_id: int) -> Pixels:
    """Return one frame as height × width × RGBA, with zeros outside the class's mask."""
    mask = frames.masks(row)[0, ..., None] == class_id
    alpha = np.full_like(mask, OPAQUE, np.uint8)
    rgba: Pixels = np.concatenate([frames.images(row)[0], alpha], 2)
    return rgba * mask


def _thumbnail(cutout: Pixels) -> Tensor:
    """Return a flattened thumbnail, which captures a cut-out's position, outline and colour."""
    channels_first = torch.from_numpy(cutout).permute(2, 0, 1).float()
    return F.adaptive_avg_pool2d(channels_first, THUMBNAIL_SIZE).flatten()
