"""EndoVis 2018 as downloaded: with ISINet's type masks if they are there, else its scene masks."""

import re
from collections.abc import Iterator
from pathlib import Path

from surg.data.checks.duplicates import unique_files
from surg.data.checks.mask_values import Colour, Legend, MaskValue
from surg.data.findings import Findings
from surg.data.importers import isinet, surgicalsam
from surg.data.importers._endovis import (
    VIDEOS_2018,
    Shot,
    by_year,
    find_typed,
    holds_typed,
    sample_2018,
    typed_source,
    year_named,
)
from surg.data.readers.classes import BACKGROUND
from surg.data.readers.files import PICTURE, Tree
from surg.data.readers.masks import MaskFile
from surg.data.source import DataSource, Importer, Options, pair_with_masks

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
TYPED_FILES = (isinet.FILES, surgicalsam.FILES)
TEST_FOLDER = re.compile(
    r"(?:.*(?:miccai|endovis|2018).*[ _-])?test(?:ing)?(?:[ _-]?(?:data|set))?"
)


def _ending(folder: str) -> str:
    return rf"seq_(?P<sequence>\d+)/{folder}/frame(?P<frame>\d+){PICTURE}"


def _shots(tree: Tree, folder: str, findings: Findings) -> Iterator[tuple[Shot, Path]]:
    for path, match in tree.find(_ending(folder)):
        above = [name.lower() for name in (path.parts[-4], *tree.folders_of(path))]
        if "repairs" in above:
            findings.note("The repairs folder is not read. To use it, copy it over the originals.")
            continue
        in_release = re.fullmatch(r"miccai_challenge.*release_\d", above[0])
        official_test = not in_release and any(map(TEST_FOLDER.fullmatch, above))
        yield Shot(int(match["sequence"]), int(match["frame"]), official_test), path


def also_reads(tree: Tree) -> bool:
    endings = [ending for ending in TYPED_FILES if holds_typed(tree, ending)]
    return any(year_named(file) != 2017 for file in find_typed(tree, *endings))


def read(tree: Tree, options: Options, findings: Findings) -> list[DataSource]:
    images = unique_files(_shots(tree, "left_frames", findings), findings)
    years = by_year(tree, find_typed(tree, *TYPED_FILES), options, findings)
    sources = [
        typed_source(files, year, images if year == 2018 else {}, options, findings)
        for year, files in years.items()
    ]
    return sources if 2018 in years else [*sources, _scene(tree, images, findings)]


def _scene(tree: Tree, images: dict[Shot, Path], findings: Findings) -> DataSource:
    classes = tuple(SCENE)
    colours: dict[MaskValue, int] = {colour: place for place, colour in enumerate(SCENE.values())}
    legend = Legend(colours | {OTHER_THREAD_COLOUR: classes.index("Thread")})
    paths = unique_files(_shots(tree, "labels", findings), findings)
    masks = {shot: MaskFile(path, legend) for shot, path in paths.items()}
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
    recognises=lambda tree: tree.has(_ending("(?:left_frames|labels)")),
    read=read,
    also_reads=also_reads,
    replaces=("isinet", "surgicalsam"),
)
