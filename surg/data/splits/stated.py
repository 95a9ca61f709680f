"""What the paths of users' own data say: the split that each stands for, and its source."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from surg.data.names import clean, word_key
from surg.data.readers.files import Tree
from surg.data.source import DataSource, Sample

SPLIT_SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}
SPLIT_SUFFIX = re.compile(r"(?:data|images|frames|split)?(?:set)?(?:20\d\d)?$")


def split_named(text: str) -> str | None:
    return SPLIT_SPELLINGS.get(SPLIT_SUFFIX.sub("", word_key(text)))


def split_among(words: Iterable[str]) -> str | None:
    return next(filter(None, map(split_named, words)), None)


def split_in(name: str) -> str | None:
    """The split among the words of a name, such as `instances_Train` or `val2017`."""
    return split_among(re.findall(r"[A-Za-z]+", name))


def mark_splits(trees: Sequence[Tree]) -> None:
    """`train/ test/` and `train.csv test.csv` state splits. A lone `test` may be just a name."""
    splits = [
        split_named(path.name)
        if path.is_dir()
        else split_in(path.stem) or split_named(path.parent.name)
        for path in (tree.root for tree in trees)
    ]
    if len(set(splits) - {None}) > 1:
        for tree, split in zip(trees, splits, strict=True):
            tree.split = split


def study_of(tree: Tree, folder: Path) -> tuple[Path, str | None]:
    """The source that a folder belongs to, and the split that it stands for, if any."""
    if (split := split_named(folder.name)) and (tree.split or tree.root in folder.parents):
        return folder.parent, split
    return folder, tree.split


def own_source(folder: Path, classes: Sequence[str], samples: list[Sample]) -> DataSource:
    return DataSource(name=clean(folder.name), classes=classes, samples=samples, folder=folder)
