"""EndoVis 2017 as the ternaus scripts leave it: cropped, with masks of type × 32."""

from pathlib import Path

from surg.data.checks.duplicates import unique_files
from surg.data.findings import Findings
from surg.data.importers._endovis import Shot, shot_2017, source_2017, type_legend
from surg.data.readers.files import PICTURE, Tree
from surg.data.readers.masks import MaskFile
from surg.data.source import DataSource, Importer, Options, pair_with_masks

TYPE_SCALE = 32


def _ending(folder: str) -> str:
    return rf"instrument_dataset_(\d+)/{folder}/frame(\d+){PICTURE}"


def read(tree: Tree, options: Options, findings: Findings) -> list[DataSource]:
    def files(folder: str) -> dict[Shot, Path]:
        found = tree.find(_ending(folder))
        return unique_files(
            ((shot_2017(int(m[1]), int(m[2])), path) for path, m in found), findings
        )

    legend = type_legend(2017, Options(), TYPE_SCALE)
    masks = {shot: MaskFile(path, legend) for shot, path in files("instruments_masks").items()}
    return [source_2017(pair_with_masks(files("images"), masks, findings), findings)]


IMPORTER = Importer(name="ternaus", recognises=lambda tree: tree.has(_ending("images")), read=read)
