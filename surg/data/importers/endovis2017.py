"""Imports EndoVis 2017 as downloaded: a mask folder per instrument, named for its type."""

import re
from collections import Counter
from functools import cache
from pathlib import Path

from surg.data.checks.duplicates import unique_files
from surg.data.checks.findings import Findings, counted
from surg.data.checks.mask_values import Legend
from surg.data.importers._endovis import TYPES, FrameId, frame_id_2017, source_2017, type_legend
from surg.data.names import name_key
from surg.data.readers.files import IMAGE_SUFFIX, FileTree
from surg.data.readers.masks import LayeredMask, Mask, MaskFile
from surg.data.source import CropBox, DataSource, Importer, Options, pair_with_masks

SEQUENCE = r"instrument_dataset_(?P<sequence>\d+)"
FRAME = rf"frame(?P<frame>\d+){IMAGE_SUFFIX}"
IMAGES = rf"{SEQUENCE}/left_frames/{FRAME}"
PART_MASKS = rf"{SEQUENCE}/ground_truth/(?!\w+Segmentation)[^/]+/{FRAME}"
TYPE_MASKS = rf"{SEQUENCE}/(?:gt/|ground_truth/)?TypeSegmentation/{FRAME}"
TEST_FOLDER = re.compile(r"/instrument_(?:\d+_\d+_testing|2017_test)/", re.IGNORECASE)

CROP = CropBox(original=(1920, 1080), box=(320, 28, 1600, 1052))
PART_VALUES = (10, 20, 30, 40)  # the masks mark parts, which all become the folder's type
# The type of each mask folder that a training sequence was published with.
PUBLISHED_INSTRUMENTS = {
    1: (1, 2, 2, 7),
    2: (2, 2, 7),
    3: (3, 3),
    4: (2, 3, 3),
    5: (1, 4, 5),
    6: (2, 3, 3, 6),
    7: (1, 4),
    8: (1, 5, 5, 6),
}


def _find_files(tree: FileTree, pattern: str) -> list[tuple[FrameId, Path]]:
    files = []
    for path, match in tree.find(pattern):
        in_test_folder = bool(TEST_FOLDER.search(match.string))
        frame_id = frame_id_2017(int(match["sequence"]), int(match["frame"]), in_test_folder)
        files.append((frame_id, path))
    return files


def _type_of_folder(folder: Path, findings: Findings) -> int | None:
    """Return the id of the one instrument type in a folder's name, or record a problem."""
    types = TYPES[2017]
    matches = [i for i in range(1, len(types)) if name_key(types[i]) in name_key(folder.name)]
    if len(matches) != 1:
        findings.problem(folder, f"must name one instrument type of: {', '.join(types[1:])}.")
        return None
    return matches[0]


@cache
def _part_legend(type_id: int) -> Legend:
    advice = "Its values are parts: 0, 10, 20, 30 and 40."
    return Legend({0: 0, **dict.fromkeys(PART_VALUES, type_id)}, advice)


def _check_all_instruments(
    sequence: int, instruments: list[tuple[int, Path]], findings: Findings
) -> None:
    """Record a problem for each mask folder that a training sequence has lost."""
    published = Counter(PUBLISHED_INSTRUMENTS.get(sequence, ()))
    found = Counter(type_id for type_id, _ in instruments)
    _, first_folder = instruments[0]
    for type_id in published - found:
        findings.problem(
            first_folder.parent,
            f"has {counted(found[type_id], 'folder')} of {TYPES[2017][type_id]} masks, but was "
            f"published with {published[type_id]}. That instrument would be read as background: "
            "unpack the download again.",
        )


def _find_instruments(
    files: list[tuple[FrameId, Path]], findings: Findings
) -> dict[tuple[int, bool], list[tuple[int, Path]]]:
    """Return the type and mask folder of each instrument, by sequence and `official_test`."""
    folders = {
        (frame_id.sequence, frame_id.official_test, path.parent.name): path.parent
        for frame_id, path in files
    }
    by_sequence: dict[tuple[int, bool], list[tuple[int, Path]]] = {}
    for (sequence, official_test, _), folder in folders.items():
        if type_id := _type_of_folder(folder, findings):
            by_sequence.setdefault((sequence, official_test), []).append((type_id, folder))
    for (sequence, official_test), instruments in by_sequence.items():
        instruments.sort()  # so that the higher id is on top where instruments overlap
        if not official_test:
            _check_all_instruments(sequence, instruments, findings)
    return by_sequence


def _layered_masks(tree: FileTree, findings: Findings) -> dict[FrameId, Mask]:
    """Return the mask of each frame that has a file for every instrument of its sequence."""
    files = _find_files(tree, PART_MASKS)
    keyed = [((frame_id, path.parent.name), path) for frame_id, path in files]
    paths = unique_files(keyed, findings)
    instruments_by_sequence = _find_instruments(files, findings)
    masks: dict[FrameId, Mask] = {}
    for frame_id in dict.fromkeys(frame_id for frame_id, _ in files):
        instruments = instruments_by_sequence.get((frame_id.sequence, frame_id.official_test), [])
        # With one instrument's file missing, that instrument would be read as background.
        if instruments and all((frame_id, folder.name) in paths for _, folder in instruments):
            layers = [
                MaskFile(paths[frame_id, folder.name], _part_legend(type_id))
                for type_id, folder in instruments
            ]
            masks[frame_id] = LayeredMask(layers)
    return masks


def recognises(tree: FileTree) -> bool:
    return any(tree.has(pattern) for pattern in (IMAGES, PART_MASKS, TYPE_MASKS))


def read(tree: FileTree, options: Options, findings: Findings) -> list[DataSource]:
    legend = type_legend(2017)
    type_masks = unique_files(_find_files(tree, TYPE_MASKS), findings)
    masks: dict[FrameId, Mask] = {key: MaskFile(path, legend) for key, path in type_masks.items()}
    masks |= _layered_masks(tree, findings)
    images = unique_files(_find_files(tree, IMAGES), findings)
    return [source_2017(pair_with_masks(images, masks, findings), findings, crop=CROP)]


IMPORTER = Importer(name="endovis2017", recognises=recognises, read=read)
