"""What every recipe has. A pipeline is a subclass, with a section of settings per stage."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import Field

from surg.data.store import Dataset
from surg.errors import UserError
from surg.metrics.counts import Tables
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
    workers: int = Field(1, ge=1, le=1024)
    """Ranks that share each long training of a sweep. `batch_size` stays the global batch."""

    @abstractmethod
    def plan(self, dataset: Dataset, precision: Precision) -> Plan:
        """The stages, ending with `evaluate`. Raises UserError if the recipe does not fit."""

    @abstractmethod
    def metric_names(self, dataset: Dataset) -> list[str]:
        """What `metrics` can hold, so that a misspelt objective fails before any work."""

    def metrics(self, entries: Mapping[str, Entry]) -> dict[str, float]:
        return dict(entries["evaluate"].metrics)

    def old_and_new(self, dataset: Dataset) -> tuple[Sequence[int], Sequence[int]]:
        """The ids of the instruments that are learned first, and of those added later."""
        return range(1, len(dataset.classes)), ()

    def diagnosis(self, dataset: Dataset, plan: Plan) -> Plan:
        """Further stages that explain a result. No score depends on them."""
        return []

    def resolve_precision(self, available: Precision) -> Precision:
        return available if self.precision == "auto" else self.precision

    def full_plan(self, dataset: Dataset, precision: Precision, *, diagnose: bool) -> Plan:
        plan = [
            replace(node, workers=self.workers) if node.stage.data_parallel else node
            for node in self.plan(dataset, precision)
        ]
        return plan + self.diagnosis(dataset, plan) if diagnose else plan

    def package(self, entries: Mapping[str, Entry], dataset: Dataset, folder: Path) -> None:
        """Fill `folder` with a model that stands alone; see `surg.pipeline.bundle`."""
        raise UserError(f"Models of the {self.pipeline} pipeline cannot be promoted.")

    def rescore(
        self, segmenter: Any, entries: Mapping[str, Entry], dataset: Dataset, split: str
    ) -> dict[str, float]:
        """The figures of `evaluate`, on any split, from the packaged model and no cached result."""
        return self.recount(segmenter, entries, dataset, split)[0]

    def recount(
        self, segmenter: Any, entries: Mapping[str, Entry], dataset: Dataset, split: str
    ) -> tuple[dict[str, float], Tables]:
        """Those figures, with the per-video counts that they follow from."""
        raise UserError(f"Models of the {self.pipeline} pipeline cannot be promoted.")

    def remarks(self, dataset: Dataset) -> list[str]:
        """What the reader of a promoted model's scores should know."""
        return []

    def check(self) -> None:
        """Checks too slow to repeat for every trial."""


def narrow(settings: Settings, base: type[S]) -> S:
    """The part of `settings` that one of its base classes defines."""
    return base(**{name: getattr(settings, name) for name in base.model_fields})
