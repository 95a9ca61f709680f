"""A model that may be promoted: how it is packaged, and how the packaged files are scored."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from surg.data.store.dataset import Dataset
from surg.data.store.frames import Frames
from surg.engine.entry import CacheEntry
from surg.errors import StoppedError, UserError
from surg.inference.bundle import open_bundle
from surg.inference.native_scores import native_metrics
from surg.inference.reuse import Encodings, reuse_encodings, reuse_logits
from surg.metrics.counts import Tables, VideoCounts
from surg.pipeline.recipe import Recipe
from surg.progress import ReportProgress
from surg.recipes.decode import open_frames
from surg.registry.versions import BUNDLE_PATH
from surg.training.device import Precision

# In points of the metric. Other devices round differently, which flips a few border pixels.
SCORE_TOLERANCE = 0.05


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A finished trial or run, with all that promotion needs to know about it."""

    identity: str  # unique, even if a sweep is deleted and its name is used again
    sweep: str | None  # None for the result of `surg run`, as is `trial`
    trial: int | None
    trial_run_id: str | None
    params: dict[str, Any]
    recipe: Recipe
    precision: Precision
    data: str  # the dataset's name
    dataset: Dataset
    stages: dict[str, str]  # name → key
    entries: Mapping[str, CacheEntry]
    metric: str  # the sweep's objective
    higher_is_better: bool
    recorded: dict[str, float]  # the trial's metrics, as the sweep has them
    encodings: Encodings = field(default_factory=dict)  # the candidates of one promotion share it

    @property
    def subject(self) -> str:
        """Its name in error messages, such as 'Trial 3'."""
        return f"Trial {self.trial}" if self.sweep else "The run"

    @property
    def members(self) -> list[int]:
        """For an ensemble, the trial number of each of its models. Otherwise empty."""
        return []

    def frames(self) -> Frames:
        """Return the frames on which it is scored."""
        return open_frames(self.entries)

    def package(self, folder: Path) -> None:
        self.recipe.package(self.entries, self.dataset, folder)

    @contextmanager
    def packaged(self) -> Iterator[tuple[Path, Any]]:
        """Package it in a temporary folder. Yield that, and the segmenter loaded from it."""
        with TemporaryDirectory() as temp:
            bundle = Path(temp, Path(BUNDLE_PATH).name)  # MLflow stores it under this name
            bundle.mkdir()
            self.package(bundle)
            segmenter = open_bundle(bundle)
            if hasattr(segmenter, "run_network"):
                reuse_encodings(segmenter, self.encodings)
                reuse_logits(segmenter)
            yield bundle, segmenter

    def score(self, segmenter: Any, split: str) -> tuple[dict[str, float], Tables]:
        """Score its packaged model on a split, as a sweep would. Return metrics and counts."""
        return self.recipe.score_packaged(segmenter, self.entries, self.dataset, split)

    def validate(
        self, segmenter: Any, report: ReportProgress, *, force: bool = False
    ) -> tuple[dict[str, float], bool]:
        """Return its validation metrics, and whether the objective is a score of the model itself.

        Raises:
            StoppedError: The packaged model's scores differ from the trial's.
            UserError: It predicts only background, and `force` is not set.
        """
        scores, tables = self.score(segmenter, "val")
        self._check_scores_reproduced(scores)
        if not force:
            self.check_finds_something(tables)
        metrics = scores | native_metrics(segmenter, self.dataset, self.frames(), "val", report)
        # Versions are compared by the recorded objective, which is the same on any device.
        metrics[self.metric] = self.recorded[self.metric]
        return metrics, self.metric in scores

    def check_finds_something(self, tables: Tables) -> None:
        """Raise UserError if these validation counts show that only background is predicted."""
        if VideoCounts.of(tables, self.dataset.classes, (), ()).only_background:
            raise UserError(
                f"{self.subject} predicts only background on the validation frames, so its score "
                "comes from that class alone. Nothing was registered. Train for longer, or at "
                "another learning rate, and check the masks with: "
                f"surg data show {self.data}"
            )

    def _check_scores_reproduced(self, scores: Mapping[str, float]) -> None:
        if self.metric in scores:
            names = [self.metric]
        else:  # the objective scores an earlier stage, so compare the means, such as val/miou
            names = [name for name in scores if name.count("/") == 1 and name in self.recorded]
        for name in names:
            difference = abs(scores[name] - self.recorded[name])
            if math.isnan(difference) or difference > SCORE_TOLERANCE:
                raise self.not_reproduced(
                    f"was recorded with {name} {self.recorded[name]:.2f}, "
                    f"but its model scores {scores[name]:.2f}"
                )

    def not_reproduced(self, evidence: str) -> StoppedError:
        """Return the error for a packaged model that is not the one that was scored."""
        fix = "run the sweep under a new name" if self.sweep else "run with another --seed"
        return StoppedError(
            f"{self.subject} {evidence}. Nothing was registered. If its weights were lost and "
            f"trained again on another device, {fix}."
        )
