"""What every recipe has. A pipeline is a subclass, with a section of settings per stage."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import Field

from surg.data.store import Dataset
from surg.pipeline.cache import Entry
from surg.pipeline.stage import Plan
from surg.settings import Settings
from surg.training.device import Precision

S = TypeVar("S", bound=Settings)


class Recipe(Settings):
    pipeline: ClassVar[str]
    presets: ClassVar[dict[str, dict[str, Any]]]  # name → dotted key → value

    seed: int = Field(0, ge=0)
    """Each stage derives its own seed from this one."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """For training; `auto` takes bfloat16 where the device has it. Scoring is always float32."""

    @abstractmethod
    def plan(self, dataset: Dataset, precision: Precision) -> Plan:
        """The stages, ending with `evaluate`. Raises UserError if the recipe does not fit."""

    @abstractmethod
    def metric_names(self, dataset: Dataset) -> list[str]:
        """What `metrics` can hold, so that a misspelt objective fails before any work."""

    def metrics(self, entries: Mapping[str, Entry]) -> dict[str, float]:
        return dict(entries["evaluate"].metrics)

    def check(self) -> None:
        """Checks too slow to repeat for every trial."""


def narrow(settings: Settings, base: type[S]) -> S:
    """The part of `settings` that one of its base classes defines."""
    return base(**{name: getattr(settings, name) for name in base.model_fields})
