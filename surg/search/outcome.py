"""What passes between a trial and a worker. It imports little, since every actor loads it."""

from typing import Any

from pydantic import BaseModel


class Task(BaseModel):
    """Take this recipe as far as it can go."""

    number: int
    pipeline: str
    values: dict[str, Any]
    dataset_id: str
    metric: str
    diagnose: bool = False
    precision: str | None = None  # None: the broker fills in the sweep's


class Outcome(BaseModel):
    metrics: dict[str, float] = {}
    stages: dict[str, str] = {}  # name → key
    computed: list[str] = []
    seconds: float = 0.0  # of a worker's time
    precision: str | None = None
    error: str | None = None  # one line
    traceback: str | None = None
    waiting: bool = False  # for a stage that another worker is computing
    fatal: bool = False  # no other trial could succeed either, as on a full disk
