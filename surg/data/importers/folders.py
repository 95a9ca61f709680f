"""Imports paired folders, `images/` and `masks/`, with `classes.csv` beside them."""

import re
from collections.abc import Sequence
from pathlib import Path

from surg.data.checks.duplicates import unique_files
from surg.data.checks.findings import Findings
from surg.data.names import fold_case
from surg.data.readers.classes import find_classes_file, read_classes
from surg.data.readers.files import IMAGE_SUFFIX, FileTree
from surg.data.readers.masks import MaskFile
from surg.data.source import DataSource, Importer, Options, Sample, pair_with_masks
from surg.data.splits.grouping import infer_videos
from surg.data.splits.split_names import first_split, source_folder_and_split

IMAGE_FOLDERS = ("images", "image", "imgs", "frames")
MASK_FOLDERS = ("masks", "mask", "labels", "annotations")
MASK_SUFFIX = re.compile(r"[ _.-](?:mask|label|seg|gt|png|jpe?g)$")


def _find_files(tree: FileTree, folder_names: Sequence[str]) -> dict[Path, str]:
    """Return the images below the first of these folder names that has any.

    Each maps to its relative path without that folder: `train/images/a.png` to `train/a.png`.
    """
    files_by_folder: dict[str, dict[Path, str]] = {name: {} for name in folder_names}
    for path, _ in tree.find(rf"[^/]+{IMAGE_SUFFIX}"):
        folders = tree.folders_of(path)[1:]
        for depth, folder in enumerate(folders):
            if folder.lower() in files_by_folder:
                other_parts = (*folders[:depth], *folders[depth + 1 :], path.name)
                files_by_folder[folder.lower()][path] = "/".join(other_parts)
    return next((files for files in files_by_folder.values() if files), {})


def _pairing_key(name: str) -> str:
    without_extension = name.rpartition(".")[0]
    return fold_case(without_extension)


def recognises(tree: FileTree) -> bool:
    return bool(_find_files(tree, MASK_FOLDERS) and _find_files(tree, IMAGE_FOLDERS))


def read(tree: FileTree, options: Options, findings: Findings) -> list[DataSource]:
    mask_names = _find_files(tree, MASK_FOLDERS)
    image_names = _find_files(tree, IMAGE_FOLDERS)
    image_files = [
        (_pairing_key(name), path) for path, name in image_names.items() if path not in mask_names
    ]
    images = unique_files(image_files, findings)
    mask_files = []
    for path, name in mask_names.items():
        key = _pairing_key(name)
        mask_files.append((key if key in images else MASK_SUFFIX.sub("", key), path))
    masks = unique_files(mask_files, findings)

    source_folder, root_split = source_folder_and_split(tree, tree.root)
    folders = [tree.root, source_folder]
    classes_file = options.classes or find_classes_file(folders, list(masks.values()))
    classes, legend = read_classes(classes_file, findings)
    samples = []
    for _, image, mask in pair_with_masks(images, masks, findings):
        name = image_names[image]
        sample = Sample(
            name=(tree.root.relative_to(source_folder) / name).as_posix(),
            video="",
            image=image,
            mask=MaskFile(mask, legend),
            split=first_split(name.split("/")[:-1]) or root_split,
        )
        samples.append(sample)
    infer_videos(samples, options, findings)
    return [DataSource.for_folder(source_folder, classes, samples)]


IMPORTER = Importer(name="folders", recognises=recognises, read=read, rank=2, public=False)
