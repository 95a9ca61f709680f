"""Converts settings between nested sections and dotted keys such as `fuse.top_k`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from yaml import YAMLError

from surg.engine.yaml_files import QUOTING_ADVICE, format_yaml, parse_yaml
from surg.errors import UserError

Values = dict[str, Any]  # by dotted key


def dotted_items(
    nested: Mapping[str, Any],
    prefix: str = "",
    is_leaf: Callable[[Mapping[str, Any]], bool] | None = None,
) -> Iterator[tuple[str, Any]]:
    """Yield each value with its dotted key. A mapping that `is_leaf` accepts counts as a value."""
    for name, value in nested.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and not (is_leaf and is_leaf(value)):
            yield from dotted_items(value, f"{key}.", is_leaf)
        else:
            yield key, value


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Values:
    """Turn `{"fuse": {"top_k": 0.1}}` into `{"fuse.top_k": 0.1}`."""
    return dict(dotted_items(nested, prefix))


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Turn `{"fuse.top_k": 0.1}` into `{"fuse": {"top_k": 0.1}}`."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *section_names, name = key.split(".")
        section = nested
        for section_name in section_names:
            if not isinstance(section.get(section_name), dict):
                section[section_name] = {}
            section = section[section_name]
        section[name] = value
    return nested


def top_level_name(key: str) -> str:
    """Return `fuse` for `fuse.top_k`, and `seed` for `seed`."""
    return key.partition(".")[0]


def parse_assignments(assignments: Iterable[str]) -> Values:
    """Parse the `key=value` texts of `--set`. Each value is YAML."""
    values: Values = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"--set takes key=value, such as fuse.top_k=0.2, not '{assignment}'.")
        try:
            value = parse_yaml(text)
        except (YAMLError, ValueError) as error:
            raise UserError(
                f"--set {assignment}: the value is not valid YAML. {QUOTING_ADVICE}."
            ) from error
        values |= flatten({key.strip(): value})
    return values


def recipe_yaml(pipeline: str, values: Mapping[str, Any]) -> str:
    """Return the text of a recipe file that `surg run` accepts."""
    return format_yaml({"pipeline": pipeline} | nest(values))
