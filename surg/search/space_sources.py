"""Builds a space from a name, a file, a dict or a bare recipe, and adds the keys of `--param`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from surg.engine.validation import validate
from surg.engine.yaml_files import read_yaml
from surg.errors import UserError
from surg.pipeline.loading import DEFAULT_PIPELINE, is_file_name, recipe_class
from surg.search.space import BUILT_IN_SPACES, Objective, Parameters, Space
from surg.search.space_loading import read_space, space_file


def load_space(source: str | Mapping[str, Any], *, has_param_option: bool) -> Space:
    """Load a space from a dict, a name or a file. A recipe gives an empty space."""
    if not isinstance(source, str):
        space = validate(Space, dict(source), "space: ")
        if not (space.params or space.configurations or has_param_option):
            raise UserError("The space has nothing to search. List recipe keys under 'params'.")
        return space
    if not _is_recipe(source):
        return read_space(space_file(source), allow_empty=has_param_option)
    if not has_param_option:
        raise UserError(
            f"'{source}' is a recipe, not a space. Say what to search, with --param KEY=A,B,C or "
            "--param KEY=LOW:HIGH."
        )
    return recipe_space(source)


def recipe_space(source: str) -> Space:
    """Return an empty space for a pipeline or recipe file. Its objective is the main metric."""
    pipeline = read_yaml(Path(source)).get("pipeline") if is_file_name(source) else source
    metric = recipe_class(str(pipeline or DEFAULT_PIPELINE)).main_metric
    return Space(recipe=source, objective=Objective(metric=metric))


def _is_recipe(source: str) -> bool:
    """Return whether `source` names a pipeline or a recipe file. A space of that name wins."""
    if is_file_name(source):
        keys = read_yaml(Path(source)).keys()
        return bool(keys) and keys.isdisjoint(Space.model_fields)
    return source not in _built_in_space_names() and _is_pipeline(source)


def _built_in_space_names() -> set[str]:
    return {path.stem for path in BUILT_IN_SPACES.glob("*.yaml")}


def _is_pipeline(name: str) -> bool:
    try:
        recipe_class(name)
    except UserError:
        return False
    return True


def with_parameters(space: Space, added: Parameters) -> Space:
    """Add or replace parameters. A replaced one keeps its conditions, unless it states others."""
    params = dict(space.params)
    for key, parameter in added.items():
        when = parameter.when or (params[key].when if key in params else {})
        params[key] = parameter.model_copy(update={"when": when})
    # A key must come before those that depend on it.
    conditions = {other for parameter in space.params.values() for other in parameter.when}
    first = {key: params[key] for key in added if key in conditions - space.params.keys()}
    return space.model_copy(update={"params": first | params})
