"""The base of every typed config."""

from pydantic import BaseModel, ConfigDict, Field


class Settings(BaseModel):
    """Immutable, and strict about unknown keys. A field's docstring is its user documentation."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        validate_default=True,
        serialize_by_alias=True,
    )


class Source(Settings):
    """Something from outside the cache. A stage key covers what it holds, not where it lies."""

    digest: str
    location: str = Field(exclude=True)
