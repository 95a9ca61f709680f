"""Reads splits from the names of a user's files and folders, such as `train/` or `test.csv`."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from surg.data.names import name_key
from surg.data.readers.files import FileTree

SPLIT_SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}
SPLIT_SUFFIX = re.compile(r"(?:data|images|frames|split)?(?:set)?(?:20\d\d)?$")


def parse_split(name: str) -> str | None:
    """Return the split that a whole name stands for, as 'Valid' and 'test_data' do."""
    return SPLIT_SPELLINGS.get(SPLIT_SUFFIX.sub("", name_key(name)))


def first_split(names: Iterable[str]) -> str | None:
    """Return the split of the first name that stands for one."""
    return next(filter(None, map(parse_split, names)), None)


def split_in_words(name: str) -> str | None:
    """Return the split that a word of the name stands for, as in `instances_Train`."""
    return first_split(re.findall(r"[A-Za-z]+", name))


def set_splits_from_roots(trees: Sequence[FileTree]) -> None:
    """Set each tree's split, if the paths that the user gave are named for different splits.

    `train/ test/` and `train.csv test.csv` give splits, but `test/` alone may be just a name.
    """
    splits = [_split_of_root(tree.root) for tree in trees]
    if len(set(splits) - {None}) > 1:
        for tree, split in zip(trees, splits, strict=True):
            tree.split = split


def _split_of_root(path: Path) -> str | None:
    if path.is_dir():
        return parse_split(path.name)
    return split_in_words(path.stem) or parse_split(path.parent.name)


def source_folder_and_split(tree: FileTree, folder: Path) -> tuple[Path, str | None]:
    """Return the folder of the source that `folder` is part of, and its split if it has one."""
    split = parse_split(folder.name)
    if split and (tree.split or tree.root in folder.parents):
        return folder.parent, split
    return folder, tree.split
