"""Reads the preprocessed EndoVis layouts, ISINet's and SurgicalSAM's, which hold either year."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from surg.data.checks.duplicates import unique_files
from surg.data.checks.findings import Findings
from surg.data.checks.mask_values import Legend
from surg.data.importers._endovis import (
    FOLDS_2017,
    SEQUENCES,
    VIDEOS_2018,
    FrameId,
    frame_id_2017,
    instrument_types,
    sample_2018,
    source_2017,
    type_legend,
)
from surg.data.readers.files import FileLocator, FileTree
from surg.data.readers.masks import LayeredMask, Mask, MaskFile
from surg.data.source import DataSource, Importer, Options, pair_with_masks
from surg.data.splits.split_names import parse_split

# This does not match a date such as 2018-11-05, which only says when the folder was made.
YEAR_IN_NAME = re.compile(
    r"(?:endo.?vis\D*(?:20)?|^20(?!\d\d[\W_]\d))(17|18)(?!\d)(?!.*(?:17|18))", re.I
)
KIND_SPELLINGS = {"image": "images", "label": "annotations"}


class PreprocessedFile(NamedTuple):
    path: Path
    kind: str  # its folder: images, annotations or binary_annotations
    subset: str  # the folder above that, such as fold0 or val
    sequence: int
    frame: int
    type_id: int | None  # of a binary mask

    def frame_id(self, year: int) -> FrameId:
        if year == 2018:
            return FrameId(self.sequence, self.frame, parse_split(self.subset) == "test")
        in_test_folder = bool(re.fullmatch(r"(?i)val\d+|test", self.subset))
        return frame_id_2017(self.sequence, self.frame, in_test_folder)


def preprocessed_importer(name: str, pattern: str) -> Importer:
    """Return an importer for a pattern with the groups subset, kind, sequence, frame and type."""
    return Importer(
        name=name,
        recognises=partial(has_preprocessed_masks, pattern=pattern),
        read=partial(_read, pattern),
    )


def _read(pattern: str, tree: FileTree, options: Options, findings: Findings) -> list[DataSource]:
    files_by_year = group_by_year(tree, find_preprocessed(tree, pattern), options, findings)
    return [
        preprocessed_source(files, year, {}, options, findings)
        for year, files in files_by_year.items()
    ]


def find_preprocessed(tree: FileTree, *patterns: str) -> Iterator[PreprocessedFile]:
    for pattern in patterns:
        for path, match in tree.find(pattern):
            kind = match["kind"].lower()
            yield PreprocessedFile(
                path=path,
                kind=KIND_SPELLINGS.get(kind, kind),
                subset=match["subset"],
                sequence=int(match["sequence"]),
                frame=int(match["frame"]),
                type_id=int(match["type"]) if match["type"] else None,
            )


def has_preprocessed_masks(tree: FileTree, pattern: str) -> bool:
    """Return whether the tree holds EndoVis masks that match the pattern.

    A user's own files may match too. They come with a classes.csv, and name no year.
    """
    has_own_classes = FileLocator().find(tree.root, "classes.csv") is not None
    masks = (file for file in find_preprocessed(tree, pattern) if file.kind != "images")
    return any(not has_own_classes or year_from_path(file) for file in masks)


def year_from_path(file: PreprocessedFile) -> int | None:
    """Return the year that the nearest folder names, if any. The pixels do not show it."""
    for folder in reversed(file.path.parts[:-1]):
        if folder.lower() == "isinet_train_val":
            return 2018
        if match := YEAR_IN_NAME.search(folder):
            names_both_years = "17" in folder and "18" in folder
            return None if names_both_years else 2000 + int(match[1])
    if re.fullmatch(r"(?i)fold[0-3]", file.subset):
        fold = int(file.subset[-1])
        return 2017 if file.sequence in FOLDS_2017[fold] else None
    return 2017 if re.fullmatch(r"(?i)val\d+", file.subset) else None


def group_by_year(
    tree: FileTree, files: Iterable[PreprocessedFile], options: Options, findings: Findings
) -> dict[int, list[PreprocessedFile]]:
    """Return each year's files, going by their paths, then --year, then their sequences."""
    files_by_year: dict[int, list[PreprocessedFile]] = {2017: [], 2018: []}
    undated = []
    path_years = {file: year_from_path(file) for file in files}
    # --year is for files whose path names no year. If there are none, it overrides the paths.
    option_overrides = None not in path_years.values()
    for file, path_year in path_years.items():
        year = (options.year or path_year) if option_overrides else (path_year or options.year)
        if year:
            files_by_year[year].append(file)
        else:
            undated.append(file)

    sequences = {file.sequence for file in undated}
    possible_years = [year for year in files_by_year if sequences <= SEQUENCES[year]]
    if len(possible_years) == 1:
        files_by_year[possible_years[0]] += undated
    elif undated:
        findings.problem(
            next(root for root in tree.roots if undated[0].path.is_relative_to(root)),
            "does not tell whether it is EndoVis 2017 or 2018, whose ids 4 to 7 mean different "
            "instruments. Give --year 2017 or --year 2018.",
        )
    for year, dated in files_by_year.items():
        for sequence in {file.sequence for file in dated} - SEQUENCES[year]:
            findings.problem(
                next(file.path for file in dated if file.sequence == sequence),
                f"is read as EndoVis {year}, which has no sequence {sequence}. Check --year.",
            )
    return {year: dated for year, dated in files_by_year.items() if dated}


def preprocessed_source(
    files: list[PreprocessedFile],
    year: int,
    original_images: dict[FrameId, Path],
    options: Options,
    findings: Findings,
) -> DataSource:
    """Return one year's files as a source. `original_images` replace their preprocessed copies."""
    masks = _list_masks(files, year, options.joint_ids, findings)
    images = _paths_of_kind("images", files, year, findings) | original_images
    frames = pair_with_masks(images, masks, findings)
    classes = instrument_types(year, options.joint_ids)
    if year == 2017:
        return source_2017(frames, findings, classes)
    # What these layouts call validation is what papers report on, so it is our test split.
    held_out = {file.frame_id(year) for file in files if parse_split(file.subset) == "val"}
    samples = [
        sample_2018(frame_id, image, mask, frame_id in held_out) for frame_id, image, mask in frames
    ]
    return DataSource(
        name="endovis2018", classes=classes, samples=samples, published_videos=VIDEOS_2018
    )


def _paths_of_kind(
    kind: str, files: list[PreprocessedFile], year: int, findings: Findings
) -> dict[FrameId, Path]:
    keyed = ((file.frame_id(year), file.path) for file in files if file.kind == kind)
    return unique_files(keyed, findings)


def _list_masks(
    files: list[PreprocessedFile], year: int, joint_ids: bool, findings: Findings
) -> dict[FrameId, Mask]:
    """Return each frame's mask of type ids, or else its binary masks as layers."""
    legend = type_legend(year, joint_ids=joint_ids)
    type_masks = _paths_of_kind("annotations", files, year, findings)
    masks: dict[FrameId, Mask] = {key: MaskFile(path, legend) for key, path in type_masks.items()}
    binary_legends: Mapping[int | None, Legend] = {
        type_id: Legend({0: 0, 1: type_id, 255: type_id}, "A binary mask holds 0 and 255.")
        for type_id in range(len(instrument_types(year, joint_ids)))
    }
    layers: dict[FrameId, list[MaskFile]] = {}
    for file in sorted(files, key=lambda file: file.type_id or 0):
        if file.kind != "binary_annotations" or file.frame_id(year) in masks:
            continue
        if file.type_id in binary_legends:
            layer = MaskFile(file.path, binary_legends[file.type_id])
            layers.setdefault(file.frame_id(year), []).append(layer)
        else:
            findings.problem(file.path, f"is not named for a known type. {legend.advice}")
    return masks | {key: LayeredMask(frame_layers) for key, frame_layers in layers.items()}
