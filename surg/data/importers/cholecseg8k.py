"""Imports CholecSeg8k: clips of laparoscopic cholecystectomy, with anatomy and two instruments."""

from pathlib import Path

from surg.data.checks.duplicates import unique_files
from surg.data.checks.findings import Findings
from surg.data.checks.mask_values import Legend, MaskValue
from surg.data.readers.classes import BACKGROUND
from surg.data.readers.files import IMAGE_SUFFIX, FileTree
from surg.data.readers.masks import MaskFile
from surg.data.source import DataSource, Importer, Options, Sample, pair_with_masks
from surg.data.store.dataset import IGNORE

# In the order of the official ids: the value in watershed masks, and the colour in colour masks.
CLASSES: dict[str, tuple[MaskValue, MaskValue]] = {
    BACKGROUND: (50, (127, 127, 127)),
    "Abdominal Wall": (11, (210, 140, 140)),
    "Liver": (21, (255, 114, 114)),
    "Gastrointestinal Tract": (13, (231, 70, 156)),
    "Fat": (12, (186, 183, 75)),
    "Grasper": (31, (170, 255, 0)),
    "Connective Tissue": (23, (255, 85, 0)),
    "Blood": (24, (255, 0, 0)),
    "Cystic Duct": (25, (255, 255, 0)),
    "L-hook Electrocautery": (32, (169, 255, 184)),
    "Gallbladder": (22, (255, 160, 165)),
    "Hepatic Vein": (33, (0, 50, 128)),
    "Liver Ligament": (5, (111, 74, 0)),
}
IGNORED_VALUES: dict[MaskValue, int] = {0: IGNORE, 255: IGNORE}  # unlabelled, and the white rim
VIDEOS = [f"video{n:02}" for n in (1, 9, 12, 17, 18, 20, *range(24, 29), 35, 37, 43, 48, 52, 55)]


def _pattern(suffix: str) -> str:
    return rf"(?P<video>video\d+)_(?P<clip>\d+)/frame_(?P<frame>\d+)_endo{suffix}{IMAGE_SUFFIX}"


def _find_files(
    tree: FileTree, suffix: str, findings: Findings
) -> dict[tuple[str, str, int], Path]:
    """Return the files with this suffix, by video, clip and frame."""
    files = [
        ((match["video"].lower(), match["clip"], int(match["frame"])), path)
        for path, match in tree.find(_pattern(suffix))
    ]
    return unique_files(files, findings)


def recognises(tree: FileTree) -> bool:
    return tree.has(_pattern(""))


def read(tree: FileTree, options: Options, findings: Findings) -> list[DataSource]:
    greys, colours = zip(*CLASSES.values(), strict=True)
    masks = {}
    # The watershed mask comes last, and so wins. The third kind, `_mask`, holds only strokes.
    for suffix, values in (("_color_mask", colours), ("_watershed_mask", greys)):
        indices = {value: index for index, value in enumerate(values)}
        legend = Legend(indices | IGNORED_VALUES, fallback=IGNORE)
        for key, path in _find_files(tree, suffix, findings).items():
            masks[key] = MaskFile(path, legend)
    images = _find_files(tree, "", findings)
    samples = [
        Sample(name=f"{video}_{clip}/frame_{frame}", video=video, image=image, mask=mask)
        for (video, clip, frame), image, mask in pair_with_masks(images, masks, findings)
    ]
    source = DataSource(
        name="cholecseg8k", classes=list(CLASSES), samples=samples, published_videos=VIDEOS
    )
    return [source]


IMPORTER = Importer(name="cholecseg8k", recognises=recognises, read=read)
