"""Paired folders, `images/` and `masks/`, with `classes.csv` beside them."""

import re
from collections.abc import Sequence
from pathlib import Path

from surg.data.checks.duplicates import unique_files
from surg.data.findings import Findings
from surg.data.names import fold_case
from surg.data.readers.classes import find_classes_file, read_classes
from surg.data.readers.files import PICTURE, Tree
from surg.data.readers.masks import MaskFile
from surg.data.source import DataSource, Importer, Options, Sample, pair_with_masks
from surg.data.splits.grouping import tell_videos
from surg.data.splits.stated import own_source, split_among, study_of

IMAGE_FOLDERS = ("images", "image", "imgs", "frames")
MASK_FOLDERS = ("masks", "mask", "labels", "annotations")
MASK_SUFFIX = re.compile(r"[ _.-](?:mask|label|seg|gt|png|jpe?g)$")


def _named(tree: Tree, folder_names: Sequence[str]) -> dict[Path, str]:
    """The pictures in the first such folder that has any, and their paths less that folder."""
    found: dict[str, dict[Path, str]] = {name: {} for name in folder_names}
    for path, _ in tree.find(rf"[^/]+{PICTURE}"):
        folders = tree.folders_of(path)[1:]
        for place, folder in enumerate(folders):
            if folder.lower() in found:
                rest = (*folders[:place], *folders[place + 1 :], path.name)
                found[folder.lower()][path] = "/".join(rest)
    return next(filter(None, found.values()), {})


def _key(name: str) -> str:
    return fold_case(name.rpartition(".")[0])


def read(tree: Tree, options: Options, findings: Findings) -> list[DataSource]:
    mask_names = _named(tree, MASK_FOLDERS)
    names = {p: name for p, name in _named(tree, IMAGE_FOLDERS).items() if p not in mask_names}
    images = unique_files(((_key(name), path) for path, name in names.items()), findings)
    keys = ((_key(name), path) for path, name in mask_names.items())
    masks = unique_files(
        ((k if k in images else MASK_SUFFIX.sub("", k), p) for k, p in keys), findings
    )
    study, split = study_of(tree, tree.root)
    classes_file = options.classes or find_classes_file([tree.root, study], list(masks.values()))
    classes, legend = read_classes(classes_file, findings)
    samples = [
        Sample(
            name=(tree.root.relative_to(study) / names[image]).as_posix(),
            video="",
            image=image,
            mask=MaskFile(mask, legend),
            split=split_among(names[image].split("/")[:-1]) or split,
        )
        for _, image, mask in pair_with_masks(images, masks, findings)
    ]
    tell_videos(samples, options, findings)
    return [own_source(study, classes, samples)]


def recognises(tree: Tree) -> bool:
    return bool(_named(tree, MASK_FOLDERS) and _named(tree, IMAGE_FOLDERS))


IMPORTER = Importer(name="folders", recognises=recognises, read=read, rank=2, public=False)
