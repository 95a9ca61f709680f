"""EndoVis 2017 as downloaded: a mask folder per instrument, named for its type."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from surg.data.checks.duplicates import unique_files
from surg.data.checks.mask_values import Legend
from surg.data.findings import Findings, counted
from surg.data.importers._endovis import TYPES, Shot, shot_2017, source_2017, type_legend
from surg.data.names import word_key
from surg.data.readers.files import PICTURE, Tree
from surg.data.readers.masks import LayeredMask, Mask, MaskFile
from surg.data.source import CropBox, DataSource, Importer, Options, pair_with_masks

SEQUENCE = r"instrument_dataset_(?P<sequence>\d+)"
FRAME = rf"frame(?P<frame>\d+){PICTURE}"
IMAGES = rf"{SEQUENCE}/left_frames/{FRAME}"
PART_MASKS = rf"{SEQUENCE}/ground_truth/(?!\w+Segmentation)[^/]+/{FRAME}"
TYPE_MASKS = rf"{SEQUENCE}/(?:gt/|ground_truth/)?TypeSegmentation/{FRAME}"
TEST_FOLDER = re.compile(r"/instrument_(?:\d+_\d+_testing|2017_test)/", re.IGNORECASE)

CROP = CropBox(original=(1920, 1080), box=(320, 28, 1600, 1052))
PARTS = (10, 20, 30, 40)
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


def _shots(tree: Tree, ending: str) -> Iterator[tuple[Shot, Path]]:
    for path, match in tree.find(ending):
        in_test_folder = bool(TEST_FOLDER.search(match.string))
        yield shot_2017(int(match["sequence"]), int(match["frame"]), in_test_folder), path


def _type_named(folder: Path, findings: Findings) -> int | None:
    types = TYPES[2017]
    named = [n for n, name in enumerate(types) if n and word_key(name) in word_key(folder.name)]
    if len(named) != 1:
        findings.problem(folder, f"must name one instrument type of: {', '.join(types[1:])}.")
        return None
    return named[0]


@cache
def _part_legend(type_id: int) -> Legend:
    mend = "Its values are parts: 0, 10, 20, 30 and 40."
    return Legend({value: type_id if value else 0 for value in (0, *PARTS)}, mend)


def _check_complete(sequence: int, instruments: list[tuple[int, Path]], findings: Findings) -> None:
    published = Counter(PUBLISHED_INSTRUMENTS.get(sequence, ()))
    found = Counter(type_id for type_id, _ in instruments)
    for type_id in published - found:
        findings.problem(
            instruments[0][1].parent,
            f"has {counted(found[type_id], 'folder')} of {TYPES[2017][type_id]} masks, but was "
            f"published with {published[type_id]}. That instrument would be read as background: "
            "unpack the download again.",
        )


def _layered_masks(tree: Tree, findings: Findings) -> dict[Shot, Mask]:
    files = list(_shots(tree, PART_MASKS))
    paths = unique_files((((shot, path.parent.name), path) for shot, path in files), findings)
    folders = {(shot.sequence, shot.official_test, p.parent.name): p.parent for shot, p in files}
    instruments: dict[tuple[int, bool], list[tuple[int, Path]]] = {}
    for (sequence, official_test, _), folder in folders.items():
        if type_id := _type_named(folder, findings):
            instruments.setdefault((sequence, official_test), []).append((type_id, folder))
    for (sequence, official_test), each in instruments.items():
        each.sort()
        if not official_test:
            _check_complete(sequence, each, findings)
    masks: dict[Shot, Mask] = {}
    for shot in dict.fromkeys(shot for shot, _ in files):
        wanted = instruments.get((shot.sequence, shot.official_test), [])
        # With one instrument's file missing, that instrument would be read as background.
        if wanted and all((shot, folder.name) in paths for _, folder in wanted):
            layers = [MaskFile(paths[shot, f.name], _part_legend(type_id)) for type_id, f in wanted]
            masks[shot] = LayeredMask(layers)
    return masks


def read(tree: Tree, options: Options, findings: Findings) -> list[DataSource]:
    legend = type_legend(2017, Options())
    masks: dict[Shot, Mask] = {
        shot: MaskFile(path, legend)
        for shot, path in unique_files(_shots(tree, TYPE_MASKS), findings).items()
    }
    masks |= _layered_masks(tree, findings)
    frames = pair_with_masks(unique_files(_shots(tree, IMAGES), findings), masks, findings)
    return [source_2017(frames, findings, crop=CROP)]


def recognises(tree: Tree) -> bool:
    return any(tree.has(ending) for ending in (IMAGES, PART_MASKS, TYPE_MASKS))


IMPORTER = Importer(name="endovis2017", recognises=recognises, read=read)
