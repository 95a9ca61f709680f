"""The schema of the files in `search_spaces/reproduce`, which describe a paper's tables."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from surg.data.store.dataset import Dataset
from surg.engine.dotted_keys import Values, flatten
from surg.engine.validation import validate
from surg.engine.yaml_files import read_yaml
from surg.search.space import BUILT_IN_SPACES, Objective
from surg.search.space_loading import space_file
from surg.settings import Settings

BUILT_IN_PAPERS = BUILT_IN_SPACES / "reproduce"


def _flatten_if_nested(written: Any) -> Any:
    return flatten(written) if isinstance(written, dict) else written


DottedValues = Annotated[Values, BeforeValidator(_flatten_if_nested)]
Name = Annotated[str, BeforeValidator(str)]  # YAML reads a bare 1 as a number


class Benchmark(Settings):
    """The data on which the published figures were measured."""

    name: str
    sources: set[str]
    """The dataset must have exactly these sources."""
    classes: int | None = None
    """How many instrument classes it has."""
    values: dict[str, list[Any]] = {}  # noqa: RUF012 (pydantic copies it)
    """Recipe keys, each with the values at which our scores are comparable."""

    def matches(self, dataset: Dataset, values: Values) -> bool:
        """Return whether scores on this dataset and recipe compare with the published ones."""
        return (
            set(dataset.index["source"].to_pylist()) == self.sources
            and self.classes in (None, len(dataset.classes) - 1)
            and all(values.get(key) in allowed for key, allowed in self.values.items())
        )


class PaperColumn(Settings):
    metric: str
    """The metric's name without its split. With a `*`, each matching metric gets a column, and the
    matched text replaces the `*` in the column's name."""
    set: DottedValues = {}  # noqa: RUF012
    """Recipe values, which override the row's."""

    @model_validator(mode="before")
    @classmethod
    def _expand_metric_name(cls, written: Any) -> Any:
        return {"metric": written} if isinstance(written, str) else written


class PaperRow(Settings):
    set: DottedValues = {}  # noqa: RUF012
    """Recipe values, which override the table's."""
    published: dict[Name, float] = {}  # noqa: RUF012
    """The paper's test score in each column."""
    after: str | None = None
    """Score the model as this stage left it, instead of the final one."""
    variant: str | None = None
    """Apply the preset PRESET-VARIANT, if it exists. It holds another method's own schedule."""
    lacking: str | None = None
    """Why surg cannot run this row."""


class PaperTable(Settings):
    title: str
    set: DottedValues = {}  # noqa: RUF012
    """Recipe values for every row, which override the user's."""
    diagnose: bool = False
    """Run the diagnostics, since this table's metrics come from them."""
    benchmark: Benchmark | None = None
    """The benchmark of this table, if it differs from the paper's."""
    folds: tuple[int, ...] = ()
    """Each figure is the mean over these of the dataset's folds."""
    columns: dict[Name, PaperColumn]
    rows: dict[Name, PaperRow]

    @model_validator(mode="after")
    def _check_published_columns(self) -> Self:
        if not any("*" in name for name in self.columns):
            for name, row in self.rows.items():
                if unknown := row.published.keys() - self.columns.keys():
                    raise ValueError(f"row '{name}' has a figure for no column: {min(unknown)}.")
        return self


class Paper(Settings):
    recipe: str
    """A pipeline's name."""
    set: DottedValues = {}  # noqa: RUF012
    """Recipe values for the paper's own method, each sweep's baseline. `--set` overrides them."""
    objective: Objective = Objective()
    """What `surg status` ranks those sweeps by."""
    benchmark: Benchmark | None = None
    tables: dict[Name, PaperTable]


def paper_file(source: str) -> Path:
    """Return the YAML file that `source` names: a path, or the name of a built-in paper."""
    return space_file(source, BUILT_IN_PAPERS, "paper")


def read_paper(path: Path) -> Paper:
    return validate(Paper, read_yaml(path), f"{path}: ")
