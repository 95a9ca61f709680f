"""Builds a recipe from a pipeline's name or a YAML file, a preset, and `--set` values."""

import pkgutil
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from surg.engine.dotted_keys import Values, flatten, nest, top_level_name
from surg.engine.user_code.importer import UserFile
from surg.engine.validation import validate
from surg.engine.yaml_files import read_yaml
from surg.errors import UserError, suggest
from surg.pipeline.recipe import Recipe
from surg.pipeline.user_classes import load_user_settings

BUILT_IN_PACKAGE = "surg.recipes"
ENTRY_POINT_GROUP = "surg.pipelines"  # other packages add a Recipe through it
DEFAULT_PIPELINE = "surgcss"  # for a recipe file that names none


def built_in_pipelines() -> list[str]:
    """Return the names of the folders in `surg/recipes`."""
    modules = pkgutil.iter_modules(import_module(BUILT_IN_PACKAGE).__path__)
    return [module.name for module in modules if module.ispkg]


@cache
def recipe_class(pipeline: str) -> type[Recipe]:
    """Return the recipe class of a built-in or plug-in pipeline."""
    built_in = built_in_pipelines()
    if pipeline in built_in:
        return import_module(f"{BUILT_IN_PACKAGE}.{pipeline}.recipe").RECIPE
    plug_ins = metadata.entry_points(group=ENTRY_POINT_GROUP)
    if pipeline in plug_ins.names:
        return plug_ins[pipeline].load()
    hint = suggest(pipeline, [*built_in, *plug_ins.names])
    raise UserError(f"'{pipeline}' is neither a pipeline nor a YAML file. {hint}")


def build_recipe(
    pipeline: str, values: Mapping[str, Any], user_files: Mapping[str, UserFile] | None = None
) -> Recipe:
    """Build a recipe from values by dotted key. Missing keys take the pipeline's defaults.

    The file of a `file.py:Class` is taken from `user_files`, or else from disk.
    """
    config = recipe_class(pipeline)
    migrated = config.migrate_values(dict(values))
    user_settings = load_user_settings(migrated, user_files or {})
    resolved = {key: setting.resolved for key, setting in user_settings.items()}
    recipe = validate(config, nest(default_values(config) | migrated | resolved))
    recipe.user_settings.update(user_settings)
    return recipe


@cache
def default_values(config: type[Recipe]) -> Values:
    """Return a recipe's defaults, which for a section can differ from those of its class."""
    return flatten(config().model_dump())


def recipe_values(recipe: Recipe) -> Values:
    """Return every setting of a recipe, by dotted key. Users' classes are named as given."""
    given = {key: setting.given for key, setting in recipe.user_settings.items()}
    return flatten(recipe.model_dump(mode="json")) | given


def resolve_recipe(
    source: str,
    *,
    preset: str | None,
    default_preset: str | None,
    overrides: Mapping[str, Any],
    also_stated: Sequence[tuple[str, Any]] = (),
) -> tuple[str, Values]:
    """Return the pipeline and the values for `build_recipe`.

    `source` is a pipeline's name or a YAML file. Overrides beat the file, which beats the preset.
    Without a `default_preset`, the recipe chooses one that suits those values and `also_stated`.
    """
    file_values = flatten(read_yaml(Path(source))) if is_file_name(source) else {"pipeline": source}
    stated_pipeline = file_values.pop("pipeline", None)
    file_preset = file_values.pop("preset", default_preset)
    overrides = dict(overrides)

    written_for = str(stated_pipeline or DEFAULT_PIPELINE)
    pipeline = str(overrides.pop("pipeline", written_for))  # `--from` switches to `teach`
    if not _accepts_recipes_of(pipeline, written_for):
        raise UserError(
            f"'{pipeline}' cannot run a {written_for} recipe. --from needs a SurgCSS recipe."
        )
    if not stated_pipeline:
        _check_sections_fit(pipeline, file_values, source)

    presets = recipe_class(pipeline).presets
    stated = [*(file_values | overrides).items(), *also_stated]
    preset = str(preset or file_preset or recipe_class(pipeline).default_preset(stated))
    if preset not in presets:
        raise UserError(f"There is no preset '{preset}'. {suggest(preset, presets)}")
    return pipeline, presets[preset] | file_values | overrides


def _accepts_recipes_of(pipeline: str, other: str) -> bool:
    config = recipe_class(pipeline)
    return config.converts_from == other or issubclass(config, recipe_class(other))


def _check_sections_fit(pipeline: str, file_values: Values, source: str) -> None:
    """Raise UserError if a file that names no pipeline has the sections of a different one."""
    sections = {top_level_name(key) for key in file_values}
    if sections <= _sections_of(pipeline) | _sections_of(DEFAULT_PIPELINE):
        return
    for other in built_in_pipelines():
        if sections <= _sections_of(other):
            raise UserError(
                f"{source} has the settings of {other}. Add the line 'pipeline: {other}'."
            )


def _sections_of(pipeline: str) -> set[str]:
    return set(recipe_class(pipeline).model_fields)


def is_file_name(source: str) -> bool:
    """Return whether `source` is a path, and not the name of something built in."""
    path = Path(source)
    return bool(path.suffix) or len(path.parts) > 1
