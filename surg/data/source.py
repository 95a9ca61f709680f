"""The interface of importers: the options that they take, and the frames that they list.

An importer only lists files. `surg.data.importing` decodes, checks, splits and stores them.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from surg.data.checks.findings import Findings, counted, examples
from surg.data.names import clean_name
from surg.data.readers.files import FileTree
from surg.data.readers.masks import Mask
from surg.data.readers.pictures import Box, Size


@dataclass(frozen=True, kw_only=True)
class Options:
    """The settings of an import, named as the options of `surg data import`."""

    formats: Sequence[str] = ()
    classes: Path | None = None
    class_map: str | None = None
    unlabelled: Sequence[str] = ()
    year: int | None = None
    joint_ids: bool = False
    video_pattern: str | None = None
    keep_empty: bool = False
    test_videos: Sequence[str] = ()
    folds: int | None = None
    split_seed: int = 0


@dataclass(frozen=True)
class CropBox:
    """The part of a frame to keep, for datasets whose frames have a border."""

    original: Size  # frames of any other size are refused, unless they are already cropped
    box: Box


@dataclass(kw_only=True, slots=True)
class Sample:
    """One frame and its mask, neither of them decoded yet."""

    name: str  # unique within its source
    video: str  # frames of one video stay in one split
    image: Path
    mask: Mask
    frame_index: int | None = None  # set where `image` is a video file
    crop: CropBox | None = None
    split: str | None = None  # as published or as the user gives it; if None, it is drawn
    fold: int | None = None  # the published fold in which this is a test frame
    # An official test frame, which may come from a training video without being a leak.
    official_test: bool = False


@dataclass(kw_only=True)
class DataSource:
    """The frames of one public dataset, or of one folder of a user's own data."""

    name: str
    classes: Sequence[str]  # background first
    samples: list[Sample] = field(default_factory=list)
    fold_count: int = 0  # of published folds
    published_videos: Sequence[str] = ()  # all videos of a complete download
    folder: Path | None = None  # distinguishes users' own sources that have the same name

    @classmethod
    def for_folder(cls, folder: Path, classes: Sequence[str], samples: list[Sample]) -> Self:
        """Return a source of a user's own data, which is named for its folder."""
        return cls(name=clean_name(folder.name), classes=classes, samples=samples, folder=folder)


@dataclass(frozen=True, kw_only=True)
class Importer:
    """A reader of one layout. Each module of `surg.data.importers` defines one, as `IMPORTER`."""

    name: str  # the value of --format
    recognises: Callable[[FileTree], bool]
    read: Callable[[FileTree, Options, Findings], list[DataSource]]
    rank: int = 1  # of the importers that recognise a path, the lowest rank reads it
    public: bool = True  # all paths in a public layout are read together, as one download
    # While this layout is being imported, it also reads the paths for which this returns True.
    also_reads: Callable[[FileTree], bool] | None = None
    replaces: Sequence[str] = ()  # the importers that would otherwise read such a path


def pair_with_masks[Key: Hashable, AnyMask: Mask | Path](
    images: dict[Key, Path], masks: dict[Key, AnyMask], findings: Findings
) -> Iterator[tuple[Key, Path, AnyMask]]:
    """Return the key, image and mask of each frame that has both, and report the others."""
    findings.frames_without_mask += [str(path) for key, path in images.items() if key not in masks]
    unpaired = [getattr(mask, "path", mask) for key, mask in masks.items() if key not in images]
    if unpaired:
        findings.note(
            f"Skipped {counted(len(unpaired), 'mask')} without a frame: {examples(unpaired)}."
        )
    return ((key, path, masks[key]) for key, path in images.items() if key in masks)
