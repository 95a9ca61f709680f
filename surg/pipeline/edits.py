"""Finds the edited code that a recipe uses, so that a sweep notices a change to it."""

from collections.abc import Iterable, Iterator, Mapping

from surg.engine.edits.snapshot import Edits, Names, current_code, qualified_names
from surg.engine.stage import BaseStage, Plan
from surg.pipeline.recipe import Recipe

# Code that a recipe names, and that only promotion runs.
PROMOTION_ONLY = (
    "surg.inference.bundle",
    "surg.inference.packaging",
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


def _stage_classes(plans: Iterable[Plan]) -> Names:
    stages = (node.stage for plan in plans for node in plan)
    return qualified_names(cls for stage in stages for cls in stage.classes_used())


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
