"""The messages between a trial and a worker. Every actor loads this, so it imports little."""

from dataclasses import dataclass
from typing import Any, Protocol

from pydantic import BaseModel, ConfigDict, Field

from surg.engine.user_code.importer import UserFile

LATENCY = "latency_ms"


class TimeLimit(BaseModel):
    """The time in which a trial must finish, and what it has to do besides this task."""

    seconds: float
    rounds: int = 1  # how many of its folds must run one after another
    fold_seconds: float = 0.0  # for all rounds, if they take as long as the baseline's


class Task(BaseModel):
    """A request to run one trial's recipe, as far as the worker can take it."""

    number: int  # of the trial
    pipeline: str
    values: dict[str, Any]  # the recipe's settings, by dotted key
    dataset_id: str
    metric: str  # the objective
    inputs: dict[str, str] = {}  # an external file's location → the digest that the driver saw
    edits: dict[str, str] | None = None  # the edited code that the driver saw; None: not checked
    user_files: dict[str, UserFile] = {}  # by the path in `values`, which a node may lack
    diagnose: bool = False
    latency: bool = False  # whether to measure it
    precision: str | None = None  # None: the broker fills in the sweep's
    # For pruning, by stage: the shares of its training after which to validate.
    validate_at: dict[str, list[float]] = {}
    time_limit: TimeLimit | None = None  # if set, a trial that would miss it is pruned


@dataclass(frozen=True)
class Validation:
    """A score from part-way through a training, on which Tune may stop the trial."""

    stage: str
    share: float  # of the training
    score: float


class Outcome(BaseModel):
    """The result of a task. Studies store it, so the stored field names must not change."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    metrics: dict[str, float] = {}
    stages: dict[str, str] = {}  # stage name → cache key
    counts: str | None = None  # packed `VideoCounts`, for the verdict
    stage_seconds: dict[str, float] = {}  # what each stage took, even if an earlier trial ran it
    computed: list[str] = []  # the stages that were not in the cache
    seconds: float = 0.0  # of a worker's time
    precision: str | None = None
    error: str | None = None  # one line
    traceback: str | None = None
    # The validations made for pruning, by stage: (share of the training, score).
    checks: dict[str, list[tuple[float, float]]] = {}
    pruned: bool = False
    too_slow: bool = False  # it was pruned since it would have missed its time limit
    only_background: bool = False  # its model predicts no other class
    folds: list["Outcome"] = []  # of a cross-validated trial, whose other fields pool them
    # Set if the next stage needs another number of workers: (that stage's key, the number).
    handover: tuple[str, int] | None = None
    waiting_for: str | None = None  # the key of a stage that another worker is computing
    # The error came from storage or the network, so a retry may succeed.
    transient: bool = Field(
        default=False, validation_alias="passing", serialization_alias="passing"
    )
    fatal: bool = False  # no other trial could succeed either, as on a full disk
    worker_lost: bool = False
    has_checkpoint: bool = False  # a training has saved one

    @property
    def can_retry(self) -> bool:
        """Whether its worker was lost, or its error may go away."""
        return self.worker_lost or (self.transient and not self.fatal)

    def parts(self) -> dict[str, "Outcome"]:
        """Return each fold's outcome, or else this one, by the prefix of its names in MLflow."""
        return {f"fold-{index}/": fold for index, fold in enumerate(self.folds)} or {"": self}

    def including(self, earlier: "Outcome") -> "Outcome":
        """Return this outcome, with the work of the same trial's earlier attempts added."""
        return self.model_copy(
            update={
                "computed": list(dict.fromkeys(earlier.computed + self.computed)),
                "seconds": earlier.seconds + self.seconds,
                "checks": earlier.checks | self.checks,
                "has_checkpoint": earlier.has_checkpoint,
            }
        )


class TrialSource(Protocol):
    """What Tune needs from a sweep's driver."""

    @property
    def failure(self) -> str | None: ...
    def next_task(self) -> Task | None: ...
    def is_done(self) -> bool: ...
    def is_behind(self, number: int, validation: Validation) -> bool: ...
    def finish(self, number: int, outcome: Outcome) -> None: ...
    def requeue(self, number: int) -> None: ...
