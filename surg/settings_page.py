"""The manual of every setting, written from the typed configs."""

import json
from collections.abc import Iterator
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from surg.engine.dotted_keys import flatten
from surg.pipeline.loading import build_recipe, recipe_class, recipe_values
from surg.recipes.teach.recipe import SETTLED, Parent
from surg.search.space import Objective, Parameter, Pruning, Space
from surg.settings import Settings, walk_fields

BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
TYPE_WORDS = {int: "integer", float: "number", str: "text", bool: "true or false"}
SPACE_PARTS: dict[str, tuple[str, type[Settings]]] = {
    "A search space": ("A YAML file for `surg sweep`; `search_spaces/` has examples.", Space),
    "A parameter": ("Each entry under `params`, named by its key in the recipe.", Parameter),
    "An objective": ("Each entry under `against`.", Objective),
    "Pruning": ("The keys under `pruning`.", Pruning),
}
INTRODUCTION = """\
# Settings

`surg settings` prints this page, from the typed configs.

A recipe is a YAML file with a `pipeline`, an optional `preset`, and any of the keys below, nested
or dotted. `--set key=value` beats the file, and the file beats the preset. The default column is
the `small` preset; `demo` and `paper` show where those differ from it.

```yaml
pipeline: surgcss
preset: small
data: {size: [192, 336]}
fuse.top_k: 0.2
```

Each incremental method's `incremental.options` are in [methods](methods.md)."""


def settings_page() -> str:
    parts = [INTRODUCTION, *_recipe("surgcss"), *_recipe("rosis")]
    settled = ", ".join(f"`{name}`" for name in ("data", *SETTLED))
    parts += [
        "## teach",
        f"[`--from`](new-instrument.md) makes this of a `surgcss` recipe. The parent model settles "
        f"{settled} and these keys.",
        _plain_table(Parent, "parent."),
    ]
    for title, (about, kind) in SPACE_PARTS.items():
        parts += [f"## {title}", about, _plain_table(kind)]
    return "\n\n".join(parts) + "\n"


def _recipe(pipeline: str) -> Iterator[str]:
    kind = recipe_class(pipeline)
    default, *others = (
        recipe_values(build_recipe(pipeline, kind.presets[name]))
        for name in ("small", "demo", "paper")
    )
    sections: dict[str, list[list[str]]] = {}
    for key, field in walk_fields(kind):
        value = default.get(key, {})
        differing = [_value(p[key]) if p.get(key, value) != value else "" for p in others]
        row = [f"`{key}`", _values(field), _value(value), *differing, _meaning(field)]
        sections.setdefault(key.partition(".")[0] if "." in key else "", []).append(row)
    for section, rows in sections.items():
        yield f"### {pipeline}: {section}" if section else f"## {pipeline}"
        yield _table(["Key", "Values", "Default", "demo", "paper", "Meaning"], rows)


def _plain_table(kind: type[Settings], prefix: str = "") -> str:
    defaults = flatten(kind.model_construct().model_dump(mode="json"), prefix)
    rows = [
        [f"`{key}`", _values(field), _value(defaults.get(key, {})), _meaning(field)]
        for key, field in walk_fields(kind, prefix)
    ]
    return _table(["Key", "Values", "Default", "Meaning"], rows)


def _values(field: FieldInfo) -> str:
    bounds = [
        f"{sign} {getattr(rule, name):g}"
        for rule in field.metadata
        for name, sign in BOUNDS.items()
        if hasattr(rule, name)
    ]
    return ", ".join([_type_words(field.annotation), *bounds])


def _type_words(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _type_words(arguments[0])
    if origin is Literal:
        return ", ".join(map(_value, arguments))
    if origin in (Union, UnionType):
        return " or ".join(map(_type_words, arguments))
    if origin in (tuple, list):
        count = f"{len(arguments)} × " if origin is tuple and ... not in arguments else ""
        return f"list of {count}{_type_words(arguments[0])}"
    plain = TYPE_WORDS | {type(None): "null", Any: "any value"}
    return plain.get(annotation, "mapping")


def _value(value: object) -> str:
    return f"`{value if isinstance(value, str) and value else json.dumps(value)}`"


def _meaning(field: FieldInfo) -> str:
    return " ".join((field.description or "").split())


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(c.replace('|', '&#124;') for c in line)} |" for line in lines)
