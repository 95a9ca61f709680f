"""The base class of every pipeline's recipe."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PrivateAttr, field_validator

from surg.data.store.dataset import Dataset
from surg.engine.dotted_keys import Values
from surg.engine.edits.snapshot import current_code
from surg.engine.entry import CacheEntry
from surg.engine.stage import Plan
from surg.engine.user_code.files import code_roots
from surg.engine.user_code.importer import UserFile
from surg.errors import UserError
from surg.metrics.counts import Tables
from surg.pipeline.folds import with_fold
from surg.pipeline.user_classes import UserSetting
from surg.settings import Settings
from surg.training.device import Precision


class Recipe(Settings):
    """A typed config that turns into a plan of stages. A subclass adds a section per stage."""

    pipeline: ClassVar[str]
    presets: ClassVar[dict[str, dict[str, Any]]]  # name → dotted key → value
    main_metric: ClassVar[str] = "val/miou"  # by which a promoted run is compared with others
    # Another pipeline whose recipes this one accepts, through `migrate_values`.
    converts_from: ClassVar[str | None] = None

    seed: int = Field(0, ge=0)
    """Each stage derives its own seed from this one."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """For training; `auto` takes bfloat16 where the device has it. Scoring is always float32."""
    workers: int = Field(1, ge=1, le=1024)
    """Workers that share each long training of a sweep. `batch_size` stays the global batch."""
    cv_fold: tuple[NonNegativeInt, Annotated[int, Field(ge=2)]] | None = None
    """`[i, K]` validates on part i of K of the train and validation videos. `folds` sets it."""

    _user_settings: dict[str, UserSetting] = PrivateAttr(default_factory=dict)

    @field_validator("cv_fold")
    @classmethod
    def _check_fold_exists(cls, fold: tuple[int, int] | None) -> tuple[int, int] | None:
        if fold and fold[0] >= fold[1]:
            raise ValueError(f"{fold[1]} folds are numbered from 0 to {fold[1] - 1}.")
        return fold

    @property
    def user_settings(self) -> dict[str, UserSetting]:
        """The settings that were given as `file.py:Class`, by key. Their fields hold class ids."""
        return self._user_settings

    @property
    def user_files(self) -> dict[str, UserFile]:
        """The files that those settings name, by the path that was given."""
        settings = self._user_settings.values()
        return {path: file for setting in settings for path, file in setting.files.items()}

    @classmethod
    def default_preset(cls, stated: Sequence[tuple[str, Any]]) -> str:
        """Return the preset for imported data, given the keys and values that the user states.

        A searched key is in `stated` once for each of its choices.
        """
        return "small"

    @classmethod
    def migrate_values(cls, values: Values) -> Values:
        """Convert values written for an earlier release, or for `converts_from`, to this recipe."""
        return values

    @abstractmethod
    def plan(self, dataset: Dataset, precision: Precision) -> Plan:
        """Return the stages, ending with `evaluate`. Raise UserError if the data does not fit."""

    @abstractmethod
    def metric_names(self, dataset: Dataset) -> list[str]:
        """Return the names that `metrics` can hold, so that a misspelt objective fails early."""

    def metrics(self, entries: Mapping[str, CacheEntry]) -> dict[str, float]:
        """Return a run's metrics, from its finished stages by node name."""
        return dict(entries["evaluate"].metrics)

    def old_and_new(self, dataset: Dataset) -> tuple[Sequence[int], Sequence[int]]:
        """Return the ids of the classes that are learned first, and of those added later."""
        return range(1, len(dataset.classes)), ()

    def diagnosis(self, dataset: Dataset, plan: Plan) -> Plan:
        """Return extra stages that explain a result. No score depends on them."""
        return []

    def check(self) -> None:
        """Raise UserError for mistakes that take too long to look for in every trial."""

    def check_user_code(self, plan: Plan) -> None:
        """Raise UserError if one of the user's own classes would fail in this plan."""

    def package(self, entries: Mapping[str, CacheEntry], dataset: Dataset, folder: Path) -> None:
        """Fill `folder` with a standalone model; see `surg.inference.bundle`."""
        raise UserError(f"Models of the {self.pipeline} pipeline cannot be promoted.")

    def score_packaged(
        self, segmenter: Any, entries: Mapping[str, CacheEntry], dataset: Dataset, split: str
    ) -> tuple[dict[str, float], Tables]:
        """Score a packaged model on any split, as `evaluate` does. Return metrics and counts."""
        raise UserError(f"Models of the {self.pipeline} pipeline cannot be promoted.")

    def remarks(self, dataset: Dataset) -> list[str]:
        """Return sentences for the model card, about how to read the scores."""
        return []

    def resolve_precision(self, available: Precision) -> Precision:
        """Return the precision to train in, given the best one that the device has."""
        return available if self.precision == "auto" else self.precision

    def full_plan(self, dataset: Dataset, precision: Precision, *, diagnose: bool) -> Plan:
        """Return the plan to run: each node has its worker count and the edits to its code."""
        plan = self.plan(dataset, precision)
        if diagnose:
            plan = plan + self.diagnosis(dataset, plan)
        if self.cv_fold:
            plan = with_fold(plan, dataset, *self.cv_fold)
        code = current_code()
        nodes = []
        for node in plan:
            workers = self.workers if node.stage.data_parallel else node.workers
            edits = code.digest_of_edits(code_roots(node.stage.classes_used()))
            nodes.append(replace(node, workers=workers, code=edits))
        return nodes
