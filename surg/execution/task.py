"""What passes between a trial and a worker. It imports little, since every actor loads it."""

from typing import Any

from pydantic import BaseModel

LATENCY = "latency_ms"


class Task(BaseModel):
    """Take this recipe as far as it can go."""

    number: int
    pipeline: str
    values: dict[str, Any]
    dataset_id: str
    metric: str
    inputs: dict[str, str] = {}  # location → the digest that the driver saw there
    edits: dict[str, str] | None = None  # the edited code that the driver saw; None: not checked
    diagnose: bool = False
    latency: bool = False  # measure it too
    precision: str | None = None  # None: the broker fills in the sweep's
    # Stage → (share of its training, lowest validation score that may go on, or None to measure).
    bars: dict[str, list[tuple[float, float | None]]] = {}


class Outcome(BaseModel):
    metrics: dict[str, float] = {}
    stages: dict[str, str] = {}  # name → key
    counts: str | None = None  # packed `VideoCounts`, for the verdict
    stage_seconds: dict[str, float] = {}  # what each took, whenever it was computed
    computed: list[str] = []
    seconds: float = 0.0  # of a worker's time
    precision: str | None = None
    error: str | None = None  # one line
    traceback: str | None = None
    checks: dict[str, list[tuple[float, float]]] = {}  # stage → (share, score), at the task's bars
    pruned: bool = False
    # The key of the stage at which it is handed to another number of workers, and that number.
    handover: tuple[str, int] | None = None
    waiting: bool = False  # for a stage that another worker is computing
    passing: bool = False  # the error is one of storage or network, and worth another try
    fatal: bool = False  # no other trial could succeed either, as on a full disk

    def after(self, earlier: "Outcome") -> "Outcome":
        """This outcome, with the work of the same trial's earlier turns."""
        return self.model_copy(
            update={
                "computed": list(dict.fromkeys(earlier.computed + self.computed)),
                "seconds": earlier.seconds + self.seconds,
                "checks": earlier.checks | self.checks,
            }
        )
