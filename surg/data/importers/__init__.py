"""The layouts that can be imported. A module here that defines `IMPORTER` is one of them."""

import importlib
import pkgutil
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from pathlib import Path

from surg.data.findings import BadFile
from surg.data.readers.files import Tree, check_reachable
from surg.data.source import Importer
from surg.data.splits.stated import mark_splits
from surg.errors import UserError, suggest


@cache
def importers() -> dict[str, Importer]:
    modules = [
        importlib.import_module(f"{__name__}.{module.name}")
        for module in pkgutil.iter_modules(__path__)
        if not module.name.startswith("_")  # code that several importers share
    ]
    found = sorted((module.IMPORTER for module in modules), key=lambda each: (each.rank, each.name))
    return {importer.name: importer for importer in found}


def choose_importers(paths: Sequence[Path], formats: Sequence[str]) -> list[tuple[Importer, Tree]]:
    """Each importer with the files that it is to read."""
    if len(formats) not in (0, 1, len(paths)):
        raise UserError("Give --format once for all sources, or once for each, in their order.")
    trees = [Tree([path]) for path in paths]
    for tree in trees:
        check_reachable(tree.root, "Name a dataset's folder, or a frames.csv.")
    if formats:
        candidates = [[_named(name)] for name in formats] * (len(paths) // len(formats))
    else:
        candidates = [_recognise(tree) for tree in trees]

    in_play = {importer.name: importer for each in candidates for importer in each}.values()
    groups: dict[object, tuple[Importer, list[Tree]]] = {}
    for tree, each in zip(trees, candidates, strict=True):
        completed = [one for one in in_play if one.also_reads and one.also_reads(tree)]
        replaced = {name for one in completed for name in (one.name, *one.replaces)}
        importer = _only(tree, completed + [one for one in each if one.name not in replaced])
        key = importer.name if importer.public else tree.root
        groups.setdefault(key, (importer, []))[1].append(tree)
    mark_splits([parts[0] for importer, parts in groups.values() if not importer.public])
    return [
        (
            importer,
            Tree([part.root for part in parts]) if importer.public and parts[1:] else parts[0],
        )
        for importer, parts in groups.values()
    ]


def _named(name: str) -> Importer:
    if name not in importers():
        raise UserError(f"No format is named '{name}'. {suggest(name, importers())}")
    return importers()[name]


def _recognise(tree: Tree) -> list[Importer]:
    for _, peers in groupby(importers().values(), key=lambda importer: importer.rank):
        if matches := [importer for importer in peers if importer.recognises(tree)]:
            return matches
    return []


def _only(tree: Tree, matches: list[Importer]) -> Importer:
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
