"""What an importer gives: a list of frames and where their masks are, with nothing decoded yet."""

import filecmp
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from surg.data.findings import Findings, counted, examples
from surg.data.readers.files import Tree
from surg.data.readers.masks import Mask
from surg.data.readers.pictures import Box, Size


@dataclass(frozen=True, kw_only=True)
class Options:
    """The settings of an import, as `surg data import` names them."""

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
    original: Size  # frames of any other size are refused, unless they are already cropped
    box: Box


@dataclass(kw_only=True, slots=True)
class Sample:
    name: str
    video: str
    image: Path
    mask: Mask
    frame_index: int | None = None  # set where `image` is a video file
    crop: CropBox | None = None
    split: str | None = None  # as published or as the user states it
    fold: int | None = None  # the published fold that tests on it
    sequel: bool = False  # an official test frame that continues a training video


@dataclass(kw_only=True)
class DataSource:
    name: str
    classes: Sequence[str]  # background first
    samples: list[Sample] = field(default_factory=list)
    fold_count: int = 0  # of published folds
    published_videos: Sequence[str] = ()  # of a whole download
    folder: Path | None = None  # tells users' own sources apart, whose names may be alike


@dataclass(frozen=True, kw_only=True)
class Importer:
    """Each module of `surg.data.importers` holds one, as `IMPORTER`."""

    name: str
    recognises: Callable[[Tree], bool]
    read: Callable[[Tree, Options, Findings], list[DataSource]]
    rank: int = 1  # the lowest rank that recognises a path gets it
    public: bool = True  # all paths in a public layout are parts of one download
    # Claims a path in another layout, if this layout is being imported too.
    completed_by: Callable[[Tree], bool] | None = None
    replaces: Sequence[str] = ()  # the importers that would otherwise read such a path


def by_key[Key: Hashable](files: Iterable[tuple[Key, Path]], findings: Findings) -> dict[Key, Path]:
    found: dict[Key, Path] = {}
    for key, path in files:
        if found.setdefault(key, path) != path and not _same_bytes(path, found[key]):
            findings.problem(path, f"is for the same frame as {found[key]}. Keep one of them.")
    return found


def _same_bytes(one: Path, other: Path) -> bool:
    """An archive that was unpacked twice does no harm."""
    try:
        return filecmp.cmp(one, other, shallow=False)
    except OSError:
        return False


def pair[Key: Hashable, Label](
    images: dict[Key, Path], masks: dict[Key, Label], findings: Findings
) -> Iterator[tuple[Key, Path, Label]]:
    """Pair by name, never by position, and account for what stays single."""
    findings.unmasked += [str(path) for key, path in images.items() if key not in masks]
    if strays := [getattr(m, "path", m) for key, m in masks.items() if key not in images]:
        findings.note(
            f"Skipped {counted(len(strays), 'mask')} without a frame: {examples(strays)}."
        )
    return ((key, path, masks[key]) for key, path in images.items() if key in masks)
