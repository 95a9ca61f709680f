"""Validates users' settings, and words pydantic's errors for someone who wrote YAML."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from surg.engine.dotted_keys import flatten
from surg.errors import UserError, suggest
from surg.settings import walk_fields

# By pydantic's error type. Its own messages name Python's types.
EXPECTED_FORMS = {
    "tuple_type": "a list, such as [a, b]",
    "list_type": "a list, such as [a, b]",
    "dict_type": "lines of the form 'key: value'",
    "model_type": "lines of the form 'key: value'",
    "string_type": "text, in quotes",
}


def validate[Config: BaseModel](
    config: type[Config], content: Mapping[str, Any], where: str = ""
) -> Config:
    """Build a config from nested values.

    Raises:
        UserError: One message, which starts with `where` and names every wrong key.
    """
    try:
        return config.model_validate(content)
    except ValidationError as error:
        problems = dict.fromkeys(_explain(config, problem) for problem in error.errors())
        raise UserError(where + " ".join(problems)) from None


def _explain(config: type[BaseModel], problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    given = problem["input"]
    if problem["type"] == "extra_forbidden":
        key = next(iter(flatten({key: given})), key)  # for an unknown section, its first key
        known_keys = [known for known, _ in walk_fields(config)]
        known_keys += _keys_of_section(config, problem["loc"][:-1])
        return f"'{key}' is not a setting. {suggest(key, known_keys)}"
    if problem["type"] == "missing":
        return f"'{key}' is missing."
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
    if form := EXPECTED_FORMS.get(problem["type"]):
        return f"{key}: the value should be {form}, but it is {given!r}."
    return f"{key}: {problem['msg'].replace('Input', 'the value')}, but it is {given!r}."


def _keys_of_section(config: type[BaseModel], path: Sequence[str | int]) -> list[str]:
    """Return the keys of the section at `path`, which may hold names that the user chose."""
    for part in path:
        if field := config.model_fields.get(str(part)):
            config = next(_configs_in(field.annotation), config)
    prefix = "".join(f"{part}." for part in path)
    return [key for key, _ in walk_fields(config, prefix)]


def _configs_in(annotation: Any) -> Iterator[type[BaseModel]]:
    """Yield the config classes in a type such as `dict[str, Parameter] | None`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _configs_in(argument)
