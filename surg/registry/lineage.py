"""`lineage.json`, the file in a promoted model that records its origin and its scores."""

import json
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, field_validator

from surg.errors import UserError
from surg.redact import redacted

FORMAT_VERSION = 2  # in version 1, every model came from a sweep
LINEAGE_FILE = "lineage.json"


class ModelForm(BaseModel):
    """What a cross-validated trial gives as an ensemble, or as a single model."""

    models: int
    metric: str  # without its split
    validation: float  # out of fold
    test: float | None
    latency_ms: float  # for one frame
    device: str


class Lineage(BaseModel):
    """The trial or run that a model comes from, with its data, settings and scores."""

    format: int = FORMAT_VERSION
    surg_version: str
    sweep: str | None  # None for the result of `surg run`, as is `trial`
    trial: int | None
    trial_run_id: str | None
    params: dict[str, Any]  # what the sweep chose
    pipeline: str
    recipe: dict[str, Any]  # every setting, by dotted key
    stages: dict[str, str]  # name → key
    data: str
    data_digest: str
    validation_digest: str
    # Covers the size, the classes and which are old. If equal, `val/*` scores can be compared.
    scoring_digest: str
    objective: str
    higher_is_better: bool
    # False if the objective scores an earlier stage, or is relative to a parent model.
    objective_scores_model: bool
    metrics: dict[str, float]
    remarks: list[str] = []  # what a reader of the scores should know
    memory: dict[str, str] = {}  # part → digest; the files are in the memory store
    members: list[int] = []  # of an ensemble: the trial of each model
    forms: list[ModelForm] = []  # of a cross-validated trial: as promoted, and the alternative

    @property
    def origin(self) -> str:
        """Return a phrase that names the trial or the run."""
        if self.sweep is None:
            return f"a run of {self.pipeline} on '{self.data}'"
        return f"trial {self.trial} of the sweep '{self.sweep}'"

    @field_validator("params", "recipe")
    @classmethod
    def _hide_credentials(cls, values: dict[str, Any]) -> dict[str, Any]:
        hidden: dict[str, Any] = redacted(values)
        return hidden

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a lineage file. Raise UserError if it is missing, damaged or of a newer format."""
        try:
            content = json.loads(path.read_text("utf-8"))
            if content["format"] > FORMAT_VERSION:
                raise UserError("This model was promoted by a newer surg. Upgrade to use it.")
            return cls.model_validate(content)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"The model's {LINEAGE_FILE} is missing or damaged. Copy or promote it again."
            ) from error
