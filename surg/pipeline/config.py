"""From a pipeline's name or a YAML file, a preset and `--set` values, to a checked recipe."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, TypeVar, get_args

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
NO_BREAK_SPACES = "\u00a0\u2007\u202f"
QUOTE_IT = "Put text in quotes if it holds ': ' or starts with a bracket"
# pydantic's error types, where its own words are Python's rather than YAML's.
SHAPES = {
    "tuple_type": "a list, such as [a, b]",
    "list_type": "a list, such as [a, b]",
    "dict_type": "lines of the form 'key: value'",
    "model_type": "lines of the form 'key: value'",
    "string_type": "text, in quotes",
}


class _StrictLoader(yaml.SafeLoader):
    def peek(self, index: int = 0) -> str:
        """Text pasted from a web page has no-break spaces, which separate like any other."""
        character: str = super().peek(index)
        return " " if character in NO_BREAK_SPACES else character

    def construct_yaml_int(self, node: yaml.ScalarNode) -> int:
        """YAML's own rule would take 042 for octal."""
        return int(node.value) if node.value.isdecimal() else super().construct_yaml_int(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """YAML's own rule would keep the last of two equal keys, silently."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    line = key.start_mark.line + 1
                    raise ValueError(f"'{key.value}' stands twice, again on line {line}")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_StrictLoader.add_constructor("tag:yaml.org,2002:int", _StrictLoader.construct_yaml_int)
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
        problem = " ".join(str(error).replace(f'in "{path}", ', "at ").split())
        raise UserError(
            f"{path} is not valid YAML: {problem}. Indent with spaces. {QUOTE_IT}."
        ) from error
    except ValueError as error:  # also an impossible date
        raise UserError(f"{path}: {error}.") from error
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
        except (yaml.YAMLError, ValueError) as error:
            raise UserError(
                f"--set {assignment}: the value is not valid YAML. {QUOTE_IT}."
            ) from error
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
        choices = [*_known_keys(kind), *_keys_beside(kind, problem["loc"])]
        return f"'{key}' is not a setting. {suggest(key, choices)}"
    if problem["type"] == "missing":
        return f"'{key}' is missing."
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
    if shape := SHAPES.get(problem["type"]):
        return f"{key}: the value should be {shape}, but it is {given!r}."
    return f"{key}: {problem['msg'].replace('Input', 'the value')}, but it is {given!r}."


def _known_keys(kind: type[Settings], prefix: str = "") -> list[str]:
    keys = []
    for name, field in kind.model_fields.items():
        key, inner = prefix + (field.alias or name), field.annotation
        is_section = isinstance(inner, type) and issubclass(inner, Settings)
        keys += _known_keys(inner, f"{key}.") if is_section else [key]  # type: ignore[arg-type]
    return keys


def _keys_beside(kind: type[Settings], place: Sequence[str | int]) -> list[str]:
    """Also under a name that the user chose, such as a class's in a prompt file."""
    for part in place[:-1]:
        if field := kind.model_fields.get(str(part)):
            kind = next(_sections_in(field.annotation), kind)
    return _known_keys(kind, "".join(f"{part}." for part in place[:-1]))


def _sections_in(annotation: Any) -> Iterator[type[Settings]]:
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        yield annotation
    for inner in get_args(annotation):
        yield from _sections_in(inner)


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
    stated = written.pop("pipeline", None)
    pipeline = str(stated or "surgcss")
    overrides = dict(overrides)
    variant = str(overrides.pop("pipeline", pipeline))  # as `--from` makes SurgCSS teach
    if not issubclass(recipe_class(variant), recipe_class(pipeline)):
        raise UserError(f"'{variant}' does not build on {pipeline}. --from needs a SurgCSS recipe.")
    pipeline = variant
    written_preset = str(written.pop("preset", default_preset))
    if not stated:
        _check_is_meant(pipeline, written, source)
    presets, preset = recipe_class(pipeline).presets, preset or written_preset
    if preset not in presets:
        raise UserError(f"There is no preset '{preset}'. {suggest(preset, presets)}")
    return pipeline, presets[preset] | written | overrides


def _check_is_meant(pipeline: str, written: Values, source: str) -> None:
    """A file that names no pipeline may have the sections of another than the default."""
    sections = {key.partition(".")[0] for key in written}
    fitting = (p for p in (pipeline, *PIPELINES) if sections <= recipe_class(p).model_fields.keys())
    if (meant := next(fitting, pipeline)) != pipeline:
        raise UserError(f"{source} has the settings of {meant}. Add the line 'pipeline: {meant}'.")


def is_file_name(source: str) -> bool:
    return bool(Path(source).suffix) or len(Path(source).parts) > 1


def recipe_values(recipe: Recipe) -> Values:
    """Every setting, by dotted key."""
    return flatten(recipe.model_dump(mode="json"))
