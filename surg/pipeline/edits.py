"""Finds the edited code that a recipe uses, so that a sweep notices a change to it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from surg.engine.edits.snapshot import Edits, Names, current_code, qualified_names
from surg.engine.stage import BaseStage, Plan
from surg.engine.user_code.files import code_roots, read_user_file, split_reference
from surg.engine.user_code.importer import UserFile
from surg.engine.user_code.usage import UsedCode
from surg.pipeline.recipe import Recipe
from surg.pipeline.user_classes import references_in

# Code that a recipe names, and that only promotion or a first check runs.
PROMOTION_ONLY = (
    "surg.inference.bundle",
    "surg.inference.packaging",
    "surg.inference.user_code",
    "surg.recipes.user_code_checks",
    "surg.rosis.packaging",
    "surg.rosis.scoring.score_segmenter",
)


def edits_within_reach(recipe: type[Recipe], plans: Iterable[Plan]) -> Edits:
    """Return every edit that a trial could use, to be recorded when a sweep starts."""
    return current_code().edits(qualified_names([recipe]) | _stage_classes(plans))


def changed_code(
    recipe: type[Recipe], plans: Iterable[Plan], recorded: Mapping[str, str]
) -> list[str]:
    """Return the files in which code that these plans use has changed since it was recorded."""
    code = current_code()
    in_stages = code.changes_since(recorded, _stage_classes(plans))
    # The recipe names every stage that it could plan, and only those in the plans count.
    excluded = qualified_names(_subclasses(BaseStage)) | _unused_by_trials(recipe)
    in_recipe = code.changes_since(recorded, qualified_names([recipe]), excluded)

    names_by_file: dict[str, list[str]] = {}
    for path, name in sorted(in_stages | in_recipe):
        names_by_file.setdefault(str(path), []).append(name)
    return [f"{path} ({', '.join(names)})" for path, names in names_by_file.items()]


def changed_user_code(
    trial_values: Iterable[Mapping[str, Any]],
    earlier: Mapping[str, UserFile],
    current: Mapping[str, UserFile],
) -> list[str]:
    """Return the users' files in which code that these trials used differs from the earlier."""
    references = {
        reference
        for values in trial_values
        for key, value in values.items()
        for reference in references_in(key, value)
    }
    names_by_file: dict[str, set[str]] = {}
    for path, class_name in map(split_reference, references):
        file = current.get(path) or read_user_file(path)
        before = UsedCode(earlier[path], class_name).digests()
        after = UsedCode(file, class_name).digests()
        for (source_name, name), _digest in before.items() ^ after.items():
            names_by_file.setdefault(file.path_of(source_name), set()).add(name)
    return [f"{path} ({', '.join(sorted(names))})" for path, names in sorted(names_by_file.items())]


def _stage_classes(plans: Iterable[Plan]) -> Names:
    stages = (node.stage for plan in plans for node in plan)
    return frozenset(name for stage in stages for name in code_roots(stage.classes_used()))


def _subclasses(base: type) -> Iterator[type]:
    subclasses: list[type] = base.__subclasses__()
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)


def _unused_by_trials(recipe: type[Recipe]) -> Names:
    """Return the names of code that no trial depends on. A sweep records its preset's values."""
    packages = {cls.__module__.rpartition(".")[0] for cls in recipe.__mro__}
    presets = [f"{package}.presets" for package in packages]
    return frozenset([*presets, *PROMOTION_ONLY])
