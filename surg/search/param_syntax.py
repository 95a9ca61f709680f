"""Parses the values of `--param` and `--vary`: `A,B,C`, or a range such as `0.001:0.1:log`."""

import math
import re
from collections.abc import Mapping
from typing import Any

from yaml import YAMLError

from surg.engine.dotted_keys import Values, dotted_items
from surg.engine.validation import validate
from surg.engine.yaml_files import parse_yaml
from surg.errors import UserError
from surg.search.space import Parameter

RANGE_FORMS = "LOW:HIGH, LOW:HIGH:log or LOW:HIGH:STEP"
# A colon after a number. Other colons belong to a choice, such as `losses.py:Focal`.
RANGE_PATTERN = re.compile(r"(^|,)\s*[-+]?[\d.]+([eE][-+]?\d+)?\s*:|^\s*:")


def parse_parameters(written: Mapping[str, Any], option: str) -> dict[str, Parameter]:
    """Return the parameters by dotted key. Errors name `option`.

    Each is written as on the command line, as a list of choices, or as in a space's file.
    """
    parameters = {}
    for key, value in dotted_items(written, is_leaf=_has_parameter_fields):
        where = f"{option} {key}: "
        parameters[key] = validate(Parameter, _parameter_fields(value, where), where)
    return parameters


def _has_parameter_fields(written: Mapping[str, Any]) -> bool:
    return not written.keys().isdisjoint({"choices", "low", "high"})


def _parameter_fields(written: Any, where: str) -> Values:
    if isinstance(written, Mapping):
        return dict(written)
    if isinstance(written, list | range):
        return {"choices": list(written)}
    if not isinstance(written, str):
        # A tuple is refused too, since (0.1, 0.5) could be two choices or a range.
        raise UserError(
            f"{where}give a list of choices, or text such as '0.1:0.5', not {written!r}."
        )
    if RANGE_PATTERN.search(written):
        return _parse_range(written, where)
    return {"choices": _parse_choices(written, where)}


def _parse_range(text: str, where: str) -> Values:
    parts = [part.strip() for part in text.split(":")]
    is_log = len(parts) == 3 and parts[2].lower() == "log"
    try:
        numbers = [float(part) for part in (parts[:2] if is_log else parts)]
    except ValueError:
        numbers = []
    if len(numbers) not in (2, 3) or not all(map(math.isfinite, numbers)):
        raise UserError(f"{where}'{text}' is not a range. Write {RANGE_FORMS}, as in 0.1:0.9:0.2.")
    return dict(zip(("low", "high", "step"), numbers, strict=False)) | {"log": is_log}


def _parse_choices(text: str, where: str) -> list[Any]:
    """Read the text as a YAML list without its brackets, so that a choice can itself be a list."""
    try:
        choices = parse_yaml(f"[{text}]")
    except (YAMLError, ValueError):
        choices = None
    if not (choices and isinstance(choices, list)):
        raise UserError(
            f"{where}'{text}' is not a list of values. Separate them with commas, as in a,b or "
            "[32,64],[64,128]."
        )
    return choices
