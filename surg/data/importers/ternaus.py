"""Imports EndoVis 2017 as the ternaus scripts leave it: cropped, with masks of type id × 32."""

from pathlib import Path

from surg.data.checks.duplicates import unique_files
from surg.data.checks.findings import Findings
from surg.data.importers._endovis import FrameId, frame_id_2017, source_2017, type_legend
from surg.data.readers.files import IMAGE_SUFFIX, FileTree
from surg.data.readers.masks import MaskFile
from surg.data.source import DataSource, Importer, Options, pair_with_masks

TYPE_SCALE = 32


def _pattern(folder: str) -> str:
    return rf"instrument_dataset_(?P<sequence>\d+)/{folder}/frame(?P<frame>\d+){IMAGE_SUFFIX}"


def _find_files(tree: FileTree, folder: str, findings: Findings) -> dict[FrameId, Path]:
    files = [
        (frame_id_2017(int(match["sequence"]), int(match["frame"])), path)
        for path, match in tree.find(_pattern(folder))
    ]
    return unique_files(files, findings)


def recognises(tree: FileTree) -> bool:
    return tree.has(_pattern("images"))


def read(tree: FileTree, options: Options, findings: Findings) -> list[DataSource]:
    images = _find_files(tree, "images", findings)
    mask_paths = _find_files(tree, "instruments_masks", findings)
    legend = type_legend(2017, scale=TYPE_SCALE)
    masks = {frame_id: MaskFile(path, legend) for frame_id, path in mask_paths.items()}
    return [source_2017(pair_with_masks(images, masks, findings), findings)]


IMPORTER = Importer(name="ternaus", recognises=recognises, read=read)
