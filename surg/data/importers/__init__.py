"""Finds the importers in this package, and chooses one for each path.

Every module here defines `IMPORTER`, except shared code, whose name starts with an underscore.
docs/datasets/new-importer.md shows how to add one.
"""

import importlib
import pkgutil
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from pathlib import Path

from surg.data.checks.findings import BadFile
from surg.data.readers.files import FileTree, check_reachable
from surg.data.source import Importer
from surg.data.splits.split_names import set_splits_from_roots
from surg.errors import UserError, suggest


@cache
def importers() -> dict[str, Importer]:
    """Return all importers by name, in order of rank."""
    found = []
    for module_info in pkgutil.iter_modules(__path__):
        if module_info.name.startswith("_"):
            continue
        module = importlib.import_module(f"{__name__}.{module_info.name}")
        if not hasattr(module, "IMPORTER"):
            raise UserError(
                f"{module.__file__} does not define IMPORTER. Add one, or start the file's name "
                "with an underscore if it holds shared code."
            )
        found.append(module.IMPORTER)
    found.sort(key=lambda importer: (importer.rank, importer.name))
    by_name: dict[str, Importer] = {}
    for importer in found:
        if by_name.setdefault(importer.name, importer) is not importer:
            raise UserError(f"Two importers are named '{importer.name}'. Rename the new one.")
    return by_name


def choose_importers(
    paths: Sequence[Path], formats: Sequence[str]
) -> list[tuple[Importer, FileTree]]:
    """Return the importers to run, each with the files that it is to read."""
    if len(formats) not in (0, 1, len(paths)):
        raise UserError("Give --format once for all sources, or once for each, in their order.")
    trees = [FileTree([path]) for path in paths]
    for tree in trees:
        check_reachable(tree.root, "Name a dataset's folder, or a frames.csv.")
    if formats:
        format_per_path = list(formats) * (len(paths) // len(formats))
        matches_per_tree = [[_importer_named(name)] for name in format_per_path]
    else:
        matches_per_tree = [_recognising_importers(tree) for tree in trees]
    in_use = {importer.name: importer for matches in matches_per_tree for importer in matches}

    # All paths of a public layout are read together. A user's own are read one by one.
    groups: dict[str | Path, tuple[Importer, list[FileTree]]] = {}
    for tree, matches in zip(trees, matches_per_tree, strict=True):
        claiming = [
            other for other in in_use.values() if other.also_reads and other.also_reads(tree)
        ]
        replaced = {name for other in claiming for name in (other.name, *other.replaces)}
        remaining = [match for match in matches if match.name not in replaced]
        importer = _single_match(tree, claiming + remaining)
        key = importer.name if importer.public else tree.root
        _, group = groups.setdefault(key, (importer, []))
        group.append(tree)

    chosen = []
    for importer, group in groups.values():
        combine = importer.public and len(group) > 1
        chosen.append((importer, FileTree([tree.root for tree in group]) if combine else group[0]))
    set_splits_from_roots([tree for importer, tree in chosen if not importer.public])
    return chosen


def _importer_named(name: str) -> Importer:
    if name not in importers():
        raise UserError(f"No format is named '{name}'. {suggest(name, importers())}")
    return importers()[name]


def _recognising_importers(tree: FileTree) -> list[Importer]:
    """Return the importers that recognise the files, from the lowest rank that has any."""
    for _, same_rank in groupby(importers().values(), key=lambda importer: importer.rank):
        if matches := [importer for importer in same_rank if importer.recognises(tree)]:
            return matches
    return []


def _single_match(tree: FileTree, matches: list[Importer]) -> Importer:
    """Return the only match, or raise `BadFile` if there are none or several."""
    if len(matches) == 1:
        return matches[0]
    if matches:
        names = " and ".join(importer.name for importer in matches)
        problem = f"holds several layouts: {names}. Name each one's folder, or give --format."
    elif tree.has(r"[^/]*\.(?:zip|tar|tgz|gz|7z|rar)"):
        problem = "is in no known layout while it is packed. Unpack the archives first."
    else:
        problem = (
            f"is in no known layout ({', '.join(importers())}). For your own data, name a "
            "frames.csv, a COCO .json, or a folder that holds images/ and masks/."
        )
    raise BadFile(tree.root, problem)
