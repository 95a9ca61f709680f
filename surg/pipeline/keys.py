"""Settings as nested sections, and as dotted keys such as `fuse.top_k`."""

from collections.abc import Mapping
from typing import Any

import yaml

Values = dict[str, Any]  # by dotted key


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Values:
    flat: Values = {}
    for key, value in nested.items():
        inner = f"{prefix}{key}"
        flat |= flatten(value, f"{inner}.") if isinstance(value, Mapping) else {inner: value}
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        place = nested
        for section in sections:
            if not isinstance(place.get(section), dict):
                place[section] = {}
            place = place[section]
        place[name] = value
    return nested


def recipe_yaml(pipeline: str, values: Mapping[str, Any]) -> str:
    """A file that `surg run` takes."""
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    content = {"pipeline": pipeline} | nest(values)
    return yaml.dump(content, Dumper=dumper, sort_keys=False, allow_unicode=True)
