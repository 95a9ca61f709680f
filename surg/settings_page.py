"""Generates docs/settings.md, the page of all settings, from the typed configs."""

import json
from collections.abc import Iterator
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from surg.engine.dotted_keys import flatten, top_level_name
from surg.pipeline.loading import build_recipe, recipe_class, recipe_values
from surg.recipes.teach.recipe import SURGCSS_ONLY_SECTIONS, ParentSettings
from surg.search.space import Objective, Parameter, Pruning, Space
from surg.settings import Settings, walk_fields

BOUND_SIGNS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
TYPE_NAMES: dict[Any, str] = {
    int: "integer",
    float: "number",
    str: "text",
    bool: "true or false",
    type(None): "null",
    Any: "any value",
}
# Heading → its introduction and its config.
SPACE_SECTIONS: dict[str, tuple[str, type[Settings]]] = {
    "A search space": ("A YAML file for `surg sweep`; `search_spaces/` has examples.", Space),
    "A parameter": ("Each entry under `params`, named by its key in the recipe.", Parameter),
    "An objective": ("Each entry under `against`.", Objective),
    "Pruning": ("The keys under `pruning`.", Pruning),
}
INTRODUCTION = """\
# Settings

`surg settings` prints this page, from the typed configs.

A recipe is a YAML file with a `pipeline`, an optional `preset`, and any of the keys below, nested
or dotted. `--set key=value` beats the file, and the file beats the preset. The first column of
values is the `small` preset, and the others show where a preset differs from it. On imported data
the default is `foundation`, where there is one.

```yaml
pipeline: surgcss
preset: small
data: {size: [192, 336]}
fuse.top_k: 0.2
```

Each incremental method's `incremental.options` are in [methods](methods.md)."""


def settings_page() -> str:
    """Return the page, in Markdown."""
    blocks = [INTRODUCTION]
    for pipeline in ("segment", "surgcss", "rosis"):
        blocks += _recipe_blocks(pipeline)
    blocks += _teach_blocks()
    for heading, (introduction, config) in SPACE_SECTIONS.items():
        blocks += [f"## {heading}", introduction, _defaults_table(config)]
    return "\n\n".join(blocks) + "\n"


def _recipe_blocks(pipeline: str) -> Iterator[str]:
    """Yield a heading and a table for each section of a recipe."""
    config = recipe_class(pipeline)
    names = [name for name in ("small", "foundation", "demo", "paper") if name in config.presets]
    defaults, *others = (
        recipe_values(build_recipe(pipeline, config.presets[name])) for name in names
    )
    rows_by_heading: dict[str, list[list[str]]] = {}
    for key, field in walk_fields(config):
        default = defaults.get(key, {})  # an empty mapping has no dotted key
        row = [f"`{key}`", _allowed_values(field), _format_value(default)]
        for preset in others:
            value = preset.get(key, default)
            row.append("" if value == default else _format_value(value))
        row.append(_description(field))
        heading = f"### {pipeline}: {top_level_name(key)}" if "." in key else f"## {pipeline}"
        rows_by_heading.setdefault(heading, []).append(row)
    for heading, rows in rows_by_heading.items():
        yield heading
        yield _table(["Key", "Values", *names, "Meaning"], rows)


def _teach_blocks() -> Iterator[str]:
    left_out = ", ".join(f"`{name}`" for name in SURGCSS_ONLY_SECTIONS)
    yield "## teach"
    yield (
        "[`--from`](new-instrument.md) turns a `surgcss` recipe into a `teach` recipe, which has "
        f"none of {left_out}. The parent model determines the size, the task and these keys."
    )
    yield _defaults_table(ParentSettings, "parent.")


def _defaults_table(config: type[Settings], prefix: str = "") -> str:
    """Return the table of a config that has no presets."""
    defaults = flatten(config.model_construct().model_dump(mode="json"), prefix)
    rows = []
    for key, field in walk_fields(config, prefix):
        default = _format_value(defaults.get(key, {}))
        rows.append([f"`{key}`", _allowed_values(field), default, _description(field)])
    return _table(["Key", "Values", "Default", "Meaning"], rows)


def _allowed_values(field: FieldInfo) -> str:
    """Return a field's type and bounds, such as `number, > 0, ≤ 1`."""
    bounds = [
        f"{sign} {getattr(constraint, name):g}"
        for constraint in field.metadata
        for name, sign in BOUND_SIGNS.items()
        if hasattr(constraint, name)
    ]
    return ", ".join([_describe_type(field.annotation), *bounds])


def _describe_type(annotation: Any) -> str:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return _describe_type(arguments[0])
    if origin is Literal:
        return ", ".join(map(_format_value, arguments))
    if origin in (Union, UnionType):
        return " or ".join(map(_describe_type, arguments))
    if origin in (tuple, list):
        has_fixed_length = origin is tuple and ... not in arguments
        length = f"{len(arguments)} × " if has_fixed_length else ""
        return f"list of {length}{_describe_type(arguments[0])}"
    return TYPE_NAMES.get(annotation, "mapping")


def _format_value(value: object) -> str:
    text = value if isinstance(value, str) and value else json.dumps(value)
    return f"`{text}`"


def _description(field: FieldInfo) -> str:
    """Return a field's docstring on one line."""
    return " ".join((field.description or "").split())


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = []
    for row in [header, ["---"] * len(header), *rows]:
        cells = [cell.replace("|", "&#124;") for cell in row]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
