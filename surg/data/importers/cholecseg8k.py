"""CholecSeg8k: clips of laparoscopic cholecystectomy, with anatomy and two instruments."""

from pathlib import Path

from surg.data.checks.duplicates import unique_files
from surg.data.checks.mask_values import Legend, MaskValue
from surg.data.findings import Findings
from surg.data.readers.classes import BACKGROUND
from surg.data.readers.files import PICTURE, Tree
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
UNLABELLED, RIM = 0, 255
VIDEOS = [f"video{n:02}" for n in (1, 9, 12, 17, 18, 20, *range(24, 29), 35, 37, 43, 48, 52, 55)]


def _ending(suffix: str) -> str:
    return rf"(video\d+)_(\d+)/frame_(\d+)_endo{suffix}{PICTURE}"


def read(tree: Tree, options: Options, findings: Findings) -> list[DataSource]:
    def files(suffix: str) -> dict[tuple[str, str, int], Path]:
        found = tree.find(_ending(suffix))
        return unique_files(
            (((m[1].lower(), m[2], int(m[3])), path) for path, m in found), findings
        )

    masks: dict[tuple[str, str, int], MaskFile] = {}
    # The watershed mask comes last, and so wins. The third kind, `_mask`, holds only strokes.
    for column, suffix in ((1, "_color_mask"), (0, "_watershed_mask")):
        meanings = {values[column]: place for place, values in enumerate(CLASSES.values())}
        legend = Legend(meanings | {UNLABELLED: IGNORE, RIM: IGNORE}, fallback=IGNORE)
        masks |= {key: MaskFile(path, legend) for key, path in files(suffix).items()}
    samples = [
        Sample(name=f"{video}_{clip}/frame_{frame}", video=video, image=image, mask=mask)
        for (video, clip, frame), image, mask in pair_with_masks(files(""), masks, findings)
    ]
    return [
        DataSource(
            name="cholecseg8k", classes=list(CLASSES), samples=samples, published_videos=VIDEOS
        )
    ]


IMPORTER = Importer(name="cholecseg8k", recognises=lambda tree: tree.has(_ending("")), read=read)
