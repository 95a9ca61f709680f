"""What a report is made from: plain data, which `surg.report.gather` takes from a sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from surg.search.verdicts.comparison import Comparison


@dataclass(frozen=True, kw_only=True)
class TrialRow:
    number: int
    state: str  # Optuna's name
    params: Mapping[str, Any]
    metrics: Mapping[str, float]
    seconds: float
    stages: Mapping[str, str] = field(default_factory=dict)  # name → key, parents first
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class TrialTable:
    """All that the exports need."""

    sweep: str
    dataset: str
    is_phantom: bool = False
    objectives: Mapping[str, int]  # metric → 1 or -1, the sign of a gain; the first one ranks
    rows: Sequence[TrialRow]
    winner: int | None = None
    front: Sequence[int] = ()  # with several objectives: the trials that no other beats on all
    confirmed: Mapping[int, Sequence[float]] = field(default_factory=dict)  # the reruns' scores
    judgements: Sequence[Comparison] = ()

    @property
    def metric(self) -> str:
        return next(iter(self.objectives))

    @property
    def sign(self) -> int:
        return self.objectives[self.metric]

    @cached_property
    def ranked(self) -> list[TrialRow]:
        """The complete trials, best first."""
        complete = [row for row in self.rows if row.state == "COMPLETE"]
        return sorted(complete, key=lambda row: -self.sign * row.metrics[self.metric])

    @cached_property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for row in self.rows for key in row.params))

    def numbered(self, number: int | None) -> TrialRow | None:
        return next((row for row in self.ranked if row.number == number), None)


@dataclass(frozen=True, kw_only=True)
class ClassGain:
    name: str
    published: float
    trial: float
    videos: int  # in which the class shows

    @property
    def gain(self) -> float:
        return self.trial - self.published


@dataclass(frozen=True, kw_only=True)
class FrameView:
    name: str
    score: float  # mean IoU of the instruments that are in it or predicted
    picture: bytes  # a JPEG: the frame, the truth and the prediction, side by side


@dataclass(frozen=True, kw_only=True)
class Gallery:
    note: str  # which frames were looked at, or why there are none
    best: Sequence[FrameView] = ()
    worst: Sequence[FrameView] = ()
    legend: Mapping[str, str] = field(default_factory=dict)  # class → CSS colour


@dataclass(frozen=True, kw_only=True)
class Contents:
    trials: TrialTable
    pipeline: str
    running: bool = False
    logarithmic: Sequence[str] = ()  # keys that were sampled on that scale
    reseeded: Sequence[str] = ()  # stages that a confirmation computed afresh
    class_gains: Sequence[ClassGain] = ()
    gallery: Gallery | None = None
    stage_seconds: Mapping[str, float] = field(default_factory=dict)  # by key, where known
    command: str = ""  # rebuilds the winner
    recipe: str = ""  # the winner's, as YAML
