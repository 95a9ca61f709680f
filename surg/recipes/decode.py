"""The `data` stage, with which every pipeline starts."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from surg.data.store.catalog import dataset_by_id
from surg.data.store.dataset import Dataset
from surg.data.store.frames import Frames, decode_dataset
from surg.engine.entry import CacheEntry
from surg.errors import UserError
from surg.pipeline.folds import FOLD, SPLITS_FILE
from surg.pipeline.stage import Node, Stage, StageJob
from surg.settings import ExternalInput, Settings

FRAMES_FILE = "frames.arrow"
BYTES_PER_PIXEL = 4  # RGB and a label

SideLength = Annotated[int, Field(ge=32, le=2048)]


class DataSettings(Settings):
    size: tuple[SideLength, SideLength] = (128, 224)
    """Height and width at which models train and sweeps score."""
    fold: int | None = Field(None, ge=0)
    """One of the dataset's stored folds, instead of its stored split."""


class Decode(Stage):
    """Decodes a dataset's frames and masks at one size, into a file that workers memory-map."""

    version = 1

    dataset: ExternalInput
    size: tuple[int, int]
    fold: int | None

    def run(self, job: StageJob) -> None:
        dataset = dataset_by_id(self.dataset.location)
        decode_dataset(dataset, self.size, self.fold, job.folder / FRAMES_FILE, job.report)


def decode_node(dataset: Dataset, settings: DataSettings) -> Node:
    """Return the node `data`. Raise UserError if the train or val split is empty."""
    splits = set(dataset.splits(settings.fold))
    if missing := [split for split in ("train", "val") if split not in splits]:
        raise UserError(
            f"The dataset has no {' and no '.join(missing)} frames. Training needs both, from "
            "different videos: import it again with more videos, or with another split."
        )
    source = ExternalInput(digest=dataset.digest, location=dataset.id)
    stage = Decode(dataset=source, size=settings.size, fold=settings.fold)
    return Node("data", stage, expected_bytes=partial(_file_size, len(dataset), settings.size))


def _file_size(frame_count: int, size: tuple[int, int]) -> int:
    height, width = size
    return frame_count * height * width * BYTES_PER_PIXEL


def open_frames(entries: Mapping[str, CacheEntry]) -> Frames:
    """Return the frames of the stage `data`, with the splits of any stage `fold`."""
    frames = Frames(entries["data"].path(FRAMES_FILE))
    if FOLD in entries:
        frames.split = np.array(json.loads(entries[FOLD].path(SPLITS_FILE).read_bytes()))
    return frames


def load_frames(job: StageJob) -> Frames:
    """Return the frames of the job's parents. Each worker opens them once."""
    fold = job.parents[FOLD].digest if FOLD in job.parents else None
    key = ("frames", job.parents["data"].path(FRAMES_FILE), fold)
    return job.workspace.get_or_load(key, lambda: open_frames(job.parents))
