"""Imports EndoVis 2018 as downloaded, with ISINet's type masks or else its own scene masks."""

import re
from pathlib import Path

from surg.data.checks.duplicates import unique_files
from surg.data.checks.findings import Findings
from surg.data.checks.mask_values import Colour, Legend, MaskValue
from surg.data.importers import isinet, surgicalsam
from surg.data.importers._endovis import VIDEOS_2018, FrameId, sample_2018
from surg.data.importers._endovis_preprocessed import (
    find_preprocessed,
    group_by_year,
    has_preprocessed_masks,
    preprocessed_source,
    year_from_path,
)
from surg.data.readers.classes import BACKGROUND
from surg.data.readers.files import IMAGE_SUFFIX, FileTree
from surg.data.readers.masks import MaskFile
from surg.data.source import DataSource, Importer, Options, pair_with_masks

# The classes of the challenge's own masks, in id order.
SCENE: dict[str, Colour] = {
    BACKGROUND: (0, 0, 0),
    "Shaft": (0, 255, 0),
    "Clasper": (0, 255, 255),
    "Wrist": (125, 255, 12),
    "Kidney Parenchyma": (255, 55, 0),
    "Covered Kidney": (24, 55, 125),
    "Thread": (187, 155, 25),
    "Clamps": (0, 255, 125),
    "Suturing Needle": (255, 255, 125),
    "Suction Instrument": (123, 15, 175),
    "Small Intestine": (124, 155, 5),
    "Ultrasound Probe": (12, 255, 141),
}
OTHER_THREAD_COLOUR = (128, 155, 25)  # as some loaders have it
PREPROCESSED_PATTERNS = (isinet.PATTERN, surgicalsam.PATTERN)
TEST_FOLDER = re.compile(
    r"(?:.*(?:miccai|endovis|2018).*[ _-])?test(?:ing)?(?:[ _-]?(?:data|set))?"
)


def _pattern(folder: str) -> str:
    return rf"seq_(?P<sequence>\d+)/{folder}/frame(?P<frame>\d+){IMAGE_SUFFIX}"


def _find_files(tree: FileTree, folder: str, findings: Findings) -> dict[FrameId, Path]:
    files = []
    for path, match in tree.find(_pattern(folder)):
        above_sequence = path.parts[-4].lower()
        ancestors = [above_sequence, *(name.lower() for name in tree.folders_of(path))]
        if "repairs" in ancestors:
            findings.note("The repairs folder is not read. To use it, copy it over the originals.")
            continue
        in_training_release = re.fullmatch(r"miccai_challenge.*release_\d", above_sequence)
        official_test = not in_training_release and any(map(TEST_FOLDER.fullmatch, ancestors))
        files.append((FrameId(int(match["sequence"]), int(match["frame"]), official_test), path))
    return unique_files(files, findings)


def recognises(tree: FileTree) -> bool:
    return tree.has(_pattern("(?:left_frames|labels)"))


def may_hold_type_masks(tree: FileTree) -> bool:
    """Return whether the tree has preprocessed files that could belong to 2018."""
    patterns = [p for p in PREPROCESSED_PATTERNS if has_preprocessed_masks(tree, p)]
    return any(year_from_path(file) != 2017 for file in find_preprocessed(tree, *patterns))


def read(tree: FileTree, options: Options, findings: Findings) -> list[DataSource]:
    images = _find_files(tree, "left_frames", findings)
    preprocessed = find_preprocessed(tree, *PREPROCESSED_PATTERNS)
    files_by_year = group_by_year(tree, preprocessed, options, findings)
    sources = [
        preprocessed_source(files, year, images if year == 2018 else {}, options, findings)
        for year, files in files_by_year.items()
    ]
    if 2018 not in files_by_year:
        sources.append(_scene_source(tree, images, findings))
    return sources


def _scene_source(tree: FileTree, images: dict[FrameId, Path], findings: Findings) -> DataSource:
    classes = tuple(SCENE)
    indices: dict[MaskValue, int] = {colour: index for index, colour in enumerate(SCENE.values())}
    legend = Legend(indices | {OTHER_THREAD_COLOUR: classes.index("Thread")})
    mask_paths = _find_files(tree, "labels", findings)
    masks = {frame_id: MaskFile(path, legend) for frame_id, path in mask_paths.items()}
    findings.note(
        "EndoVis 2018's own masks give parts and anatomy. For instrument types, name the "
        "folder of ISINet's annotations as a further source."
    )
    samples = [sample_2018(*frame) for frame in pair_with_masks(images, masks, findings)]
    return DataSource(
        name="endovis2018-scene", classes=classes, samples=samples, published_videos=VIDEOS_2018
    )


IMPORTER = Importer(
    name="endovis2018",
    recognises=recognises,
    read=read,
    also_reads=may_hold_type_masks,
    replaces=("isinet", "surgicalsam"),
)
