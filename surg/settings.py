"""The base class of every typed config, and the two ways to walk one."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic.fields import FieldInfo

KEY_CONTEXT = "key"  # tells a field's serialiser that its value goes in a stage's key


class Settings(BaseModel):
    """An immutable config that rejects unknown keys. A field's docstring documents it for users."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        validate_default=True,
        serialize_by_alias=True,
    )


class AddedLater:
    """Marks a setting that a stage did not have at first, as in `Annotated[float, AddedLater]`.

    Its default must keep the old behaviour. At that value it is left out of the stage's key, so the
    results that were cached without it are still found.
    """


def dump_for_key(settings: Settings) -> dict[str, Any]:
    """Return the settings as JSON values, without the `AddedLater` ones that have their default."""
    excluded = _added_and_unchanged(settings)
    return settings.model_dump(mode="json", exclude=excluded, context=KEY_CONTEXT)


def _added_and_unchanged(settings: Settings) -> dict[str, Any]:
    excluded: dict[str, Any] = {}
    for name, field in type(settings).model_fields.items():
        value = getattr(settings, name)
        if AddedLater in field.metadata and value == field.default:
            excluded[name] = True
        elif isinstance(value, Settings):
            excluded[name] = _added_and_unchanged(value)
    return excluded


class ExternalInput(Settings):
    """A dataset or a weights file. Its digest is part of a stage's key; its location is not."""

    digest: str
    location: str = Field(exclude=True)


def as_base_settings[S: Settings](settings: Settings, base: type[S]) -> S:
    """Return the part of `settings` that one of its base classes defines."""
    return base(**{name: getattr(settings, name) for name in base.model_fields})


def walk_fields(config: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield the dotted key and the field of every setting in a config class and its sections."""
    for name, field in config.model_fields.items():
        key = prefix + (field.alias or name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from walk_fields(field.annotation, f"{key}.")
        else:
            yield key, field


def walk_settings(value: Any) -> Iterator[Settings]:
    """Yield every `Settings` object in a value, at any depth, starting with the value itself."""
    if isinstance(value, Settings):
        yield value
        value = vars(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from walk_settings(item)
