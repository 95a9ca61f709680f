"""From a pipeline's name or a YAML file, a preset and `--set` values, to a checked recipe."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from surg.errors import UserError, suggest
from surg.pipeline.keys import Values, flatten, nest
from surg.pipeline.recipe import Recipe
from surg.settings import Settings

S = TypeVar("S", bound=Settings)

# Name → the module that has its RECIPE.
PIPELINES = {
    "surgcss": "surg.pipeline.surgcss.recipe",
    "rosis": "surg.pipeline.rosis.recipe",
    "teach": "surg.pipeline.teach.recipe",
}
ENTRY_POINT_GROUP = "surg.pipelines"  # through which other packages add a Recipe
LARGEST_YAML_BYTES = 1_000_000


class _StrictLoader(yaml.SafeLoader):
    """YAML's own rule would keep the last of two equal keys, silently."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"'{key.value}' stands twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 takes 1e-3 for text, and researchers write rates that way.
_StrictLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > LARGEST_YAML_BYTES:
            raise UserError(f"{path} is over 1 MB, which is too large for a file of settings.")
        with path.open("rb") as file:
            content = yaml.load(file, _StrictLoader)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.reader.ReaderError as error:
        raise UserError(f"{path} is not text in UTF-8. Save it in that encoding.") from error
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold lines of the form 'key: value'.")
    return content


def parse_assignments(assignments: Iterable[str]) -> Values:
    values: Values = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"--set takes key=value, such as fuse.top_k=0.2, not '{assignment}'.")
        try:
            values |= flatten({key.strip(): yaml.load(text, _StrictLoader)})
        except yaml.YAMLError as error:
            raise UserError(f"--set {assignment}: the value is not valid YAML.") from error
    return values


def validate(kind: type[S], content: Mapping[str, Any], where: str = "") -> S:
    """Build settings, or say in one message which keys are wrong. `where` prefixes it."""
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        problems = dict.fromkeys(_explain(kind, problem) for problem in error.errors())
        raise UserError(where + " ".join(problems)) from None


def _explain(kind: type[Settings], problem: Mapping[str, Any]) -> str:
    key, given = ".".join(map(str, problem["loc"])), problem["input"]
    if problem["type"] == "extra_forbidden":
        key = next(iter(flatten({key: given})), key)
        return f"'{key}' is not a setting. {suggest(key, known_keys(kind))}"
    if problem["type"] == "missing":
        return f"'{key}' is missing."
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
    return f"{key}: {problem['msg'].replace('Input', 'the value')}, but it is {given!r}."


def known_keys(kind: type[Settings], prefix: str = "") -> list[str]:
    keys = []
    for name, field in kind.model_fields.items():
        key, inner = prefix + (field.alias or name), field.annotation
        is_section = isinstance(inner, type) and issubclass(inner, Settings)
        keys += known_keys(inner, f"{key}.") if is_section else [key]  # type: ignore[arg-type]
    return keys


@cache
def recipe_class(pipeline: str) -> type[Recipe]:
    if pipeline in PIPELINES:
        kind: type[Recipe] = import_module(PIPELINES[pipeline]).RECIPE
    elif pipeline in (added := metadata.entry_points(group=ENTRY_POINT_GROUP)).names:
        kind = added[pipeline].load()
    else:
        hint = suggest(pipeline, [*PIPELINES, *added.names])
        raise UserError(f"'{pipeline}' is neither a pipeline nor a YAML file. {hint}")
    return kind


def build_recipe(pipeline: str, values: Mapping[str, Any]) -> Recipe:
    kind = recipe_class(pipeline)
    return validate(kind, nest(_defaults(kind) | dict(values)))


@cache
def _defaults(kind: type[Recipe]) -> Values:
    """A recipe's own defaults for a section, which differ from those of the section's class."""
    return flatten(kind().model_dump())


def resolve_recipe(
    source: str, *, preset: str | None, default_preset: str, overrides: Mapping[str, Any]
) -> tuple[str, Values]:
    """The pipeline, and the values that `build_recipe` takes: overrides, over file, over preset."""
    written = flatten(read_yaml(Path(source))) if is_file_name(source) else {"pipeline": source}
    pipeline = str(written.pop("pipeline", "surgcss"))
    overrides = dict(overrides)
    variant = str(overrides.pop("pipeline", pipeline))  # as `--from` makes SurgCSS teach
    if not issubclass(recipe_class(variant), recipe_class(pipeline)):
        raise UserError(f"'{variant}' does not build on {pipeline}. --from needs a SurgCSS recipe.")
    pipeline = variant
    written_preset = str(written.pop("preset", default_preset))
    presets, preset = recipe_class(pipeline).presets, preset or written_preset
    if preset not in presets:
        raise UserError(f"There is no preset '{preset}'. {suggest(preset, presets)}")
    return pipeline, presets[preset] | written | overrides


def is_file_name(source: str) -> bool:
    return bool(Path(source).suffix) or len(Path(source).parts) > 1


def recipe_values(recipe: Recipe) -> Values:
    """Every setting, by dotted key."""
    return flatten(recipe.model_dump(mode="json"))
