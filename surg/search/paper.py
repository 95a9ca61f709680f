"""A paper's tables, as a file in `search_spaces/reproduce` states them."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from surg.data.store.dataset import Dataset
from surg.engine.dotted_keys import Values, flatten
from surg.engine.validation import validate
from surg.engine.yaml_files import read_yaml
from surg.search.define import space_file
from surg.search.space import BUILT_IN_SPACES, Objective
from surg.settings import Settings

BUILT_IN_PAPERS = BUILT_IN_SPACES / "reproduce"

Flat = Annotated[Values, BeforeValidator(lambda v: flatten(v) if isinstance(v, dict) else v)]
Name = Annotated[str, BeforeValidator(str)]  # YAML reads a bare 1 as a number


class Benchmark(Settings):
    """The data on which the published figures were measured."""

    name: str
    sources: set[str]
    """The sources that the dataset has, and no other."""
    classes: int | None = None
    """How many instrument classes it has."""
    values: dict[str, list[Any]] = {}  # noqa: RUF012 (pydantic copies it)
    """Recipe keys, each with the values under which the figures compare."""

    def matches(self, dataset: Dataset, values: Values) -> bool:
        return (
            set(dataset.index["source"].to_pylist()) == self.sources
            and self.classes in (None, len(dataset.classes) - 1)
            and all(values.get(key) in allowed for key, allowed in self.values.items())
        )


class Column(Settings):
    metric: str
    """Without its split. With a `*`, there is a column for each match, which fills the name's."""
    set: Flat = {}  # noqa: RUF012
    """Recipe values, over those of the row."""

    @model_validator(mode="before")
    @classmethod
    def _a_metric_is_enough(cls, written: Any) -> Any:
        return {"metric": written} if isinstance(written, str) else written


class Row(Settings):
    set: Flat = {}  # noqa: RUF012
    """Recipe values, over those of the table."""
    published: dict[Name, float] = {}  # noqa: RUF012
    """By column: the paper's test score."""
    after: str | None = None
    """Score the model as this stage left it, instead of the final one."""
    variant: str | None = None
    """Take what the preset PRESET-VARIANT changes, if there is one: a baseline's own schedule."""
    lacking: str | None = None
    """Why we cannot run this row."""


class Table(Settings):
    title: str
    set: Flat = {}  # noqa: RUF012
    """Recipe values for every row, over the user's."""
    diagnose: bool = False
    """Its metrics come from the diagnostics."""
    benchmark: Benchmark | None = None
    """Instead of the paper's."""
    folds: tuple[int, ...] = ()
    """Each figure is the mean over these of the dataset's folds."""
    columns: dict[Name, Column]
    rows: dict[Name, Row]

    @model_validator(mode="after")
    def _published_figures_have_columns(self) -> Self:
        if not any("*" in name for name in self.columns):
            for name, row in self.rows.items():
                if unknown := row.published.keys() - self.columns.keys():
                    raise ValueError(f"row '{name}' has a figure for no column: {min(unknown)}.")
        return self


class Paper(Settings):
    recipe: str
    """A pipeline's name."""
    set: Flat = {}  # noqa: RUF012
    """The paper's own method, which is trial 0 of each table's sweep. The user's values win."""
    objective: Objective = Objective()
    """What `surg status` ranks those sweeps by."""
    benchmark: Benchmark | None = None
    tables: dict[Name, Table]


def paper_file(source: str) -> Path:
    return space_file(source, BUILT_IN_PAPERS, "paper")


def read_paper(path: Path) -> Paper:
    return validate(Paper, read_yaml(path), f"{path}: ")
