"""Where a promoted model came from, and what it scored. It travels with the model."""

import json
from typing import Any, Self

from pydantic import BaseModel

from surg.errors import UserError

FORMAT_VERSION = 1
LINEAGE_FILE = "lineage.json"


class Lineage(BaseModel):
    format: int = FORMAT_VERSION
    surg_version: str
    sweep: str
    trial: int
    trial_run_id: str | None
    params: dict[str, Any]  # what the sweep chose
    pipeline: str
    recipe: dict[str, Any]  # every setting, by dotted key
    stages: dict[str, str]  # name → key
    data: str
    data_digest: str
    validation_digest: str
    # Equal for two models whose `val/*` figures mean the same: size, classes, and which are Old.
    scoring_digest: str
    objective: str
    higher_is_better: bool
    metrics: dict[str, float]
    remarks: list[str] = []  # what a reader of the scores should know
    memory: dict[str, str] = {}  # part → digest; the files are kept apart from the model

    @classmethod
    def read(cls, text: str) -> Self:
        content = json.loads(text)
        if content["format"] > FORMAT_VERSION:
            raise UserError("This model was promoted by a newer surg. Upgrade to use it.")
        return cls.model_validate(content)
