"""The plain data that a report shows. `surg.report.gather` collects it from a sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from surg.search.verdicts.comparison import Comparison


@dataclass(frozen=True, kw_only=True)
class TrialRow:
    """One trial of a sweep."""

    number: int
    state: str  # the name of an Optuna TrialState
    params: Mapping[str, Any]
    metrics: Mapping[str, float]
    seconds: float
    stages: Mapping[str, str] = field(default_factory=dict)  # name → cache key, parents first
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class TrialTable:
    """A sweep's trials and verdicts: all that the CSV, Parquet and LaTeX exports need."""

    sweep: str
    dataset: str
    is_phantom: bool = False
    objectives: Mapping[str, int]  # metric → 1 (maximise) or -1; the first ranks the trials
    rows: Sequence[TrialRow]
    winner: int | None = None
    front: Sequence[int] = ()  # the trials on the Pareto front, if there are several objectives
    rerun_scores: Mapping[int, Sequence[float]] = field(default_factory=dict)  # by trial number
    comparisons: Sequence[Comparison] = ()  # with the baseline; the first objective's comes first

    @property
    def metric(self) -> str:
        """The first objective."""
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
    def param_keys(self) -> list[str]:
        """The key of every parameter that any trial has."""
        return list(dict.fromkeys(key for row in self.rows for key in row.params))

    def find_complete(self, number: int | None) -> TrialRow | None:
        """Return the trial with this number, or None unless it is complete."""
        return next((row for row in self.ranked if row.number == number), None)


@dataclass(frozen=True, kw_only=True)
class ClassGain:
    """One class's IoU in a trial and in the baseline."""

    name: str
    baseline_iou: float
    trial_iou: float
    video_count: int  # of the videos in which the class appears

    @property
    def gain(self) -> float:
        return self.trial_iou - self.baseline_iou


@dataclass(frozen=True, kw_only=True)
class GalleryFrame:
    name: str
    score: float  # mean IoU of the instruments that are annotated or predicted in it
    jpeg: bytes  # the frame, the ground truth and the prediction, side by side


@dataclass(frozen=True, kw_only=True)
class Gallery:
    """The winner's best and worst validation frames."""

    note: str  # which frames were scored, or why there are none
    best: Sequence[GalleryFrame] = ()
    worst: Sequence[GalleryFrame] = ()
    legend: Mapping[str, str] = field(default_factory=dict)  # class → CSS colour


@dataclass(frozen=True, kw_only=True)
class ReportContents:
    """All that the HTML page shows."""

    trials: TrialTable
    pipeline: str
    running: bool = False
    log_scale_keys: Sequence[str] = ()  # parameters that were sampled on a log scale
    reseeded_stages: Sequence[str] = ()  # those that a confirmation computed again
    class_gains: Sequence[ClassGain] = ()
    gallery: Gallery | None = None
    stage_seconds: Mapping[str, float] = field(default_factory=dict)  # by cache key, where known
    command: str = ""  # rebuilds the winner
    recipe: str = ""  # the winner's, as YAML
