"""Turns cross-validated trials into a candidate, by their out-of-fold predictions."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from surg.continual.scoring import SplitScores, score_split
from surg.data.store.frames import Frames, Pixels, Rows
from surg.inference.bundle import set_postprocessor
from surg.inference.native_scores import native_metrics_of_labels
from surg.inference.out_of_fold import PREDICTIONS_FILE, StoredPredictions, averaged
from surg.inference.packaging import SavedModel, package_ensemble
from surg.inference.postprocess_search import choose_postprocessor
from surg.metrics.counts import Tables
from surg.models.ensemble import average_logits
from surg.models.postprocess import Postprocessor
from surg.progress import ReportProgress
from surg.recipes.evaluate import Evaluate
from surg.recipes.model_recipe import ModelRecipe
from surg.registry.candidate import Candidate
from surg.training.device import float32_inference

# In points of the objective. Another decoder costs little time, and another encoder a lot.
MIN_GAIN = 0.1
MIN_GAIN_FOR_NEW_ENCODER = 0.5
# Of the foreground's probability. Resizing a frame twice moves a little, and other weights a lot.
MAX_MOVED_SHARE = 0.15


@dataclass(frozen=True)
class FoldModels:
    """A cross-validated trial, as a candidate for each of its folds."""

    folds: Sequence[Candidate]

    @property
    def recipe(self) -> ModelRecipe:
        recipe = self.folds[0].recipe
        assert isinstance(recipe, ModelRecipe)
        return recipe

    @cached_property
    def evaluation(self) -> Evaluate:
        return self.recipe.evaluation(self.folds[0].dataset)[0]

    @cached_property
    def predictions(self) -> StoredPredictions:
        files = [fold.entries["evaluate"].path(PREDICTIONS_FILE) for fold in self.folds]
        return StoredPredictions(files)

    @cached_property
    def frames(self) -> Frames:
        """Its frames, with the training frames marked as validation too."""
        frames = copy.copy(self.folds[0].frames())
        frames.split = np.where(frames.split == "train", "val", frames.split)
        return frames

    def saved_models(self) -> list[SavedModel]:
        return [self.recipe.saved_model(fold.entries, fold.dataset) for fold in self.folds]

    def shares_encoder_with(self, other: Self) -> bool:
        key = self.folds[0].stages.get("features")
        return key is not None and key == other.folds[0].stages.get("features")


class Mixture:
    """The mean of some trials' out-of-fold predictions. The first trial decides the settings."""

    def __init__(self, trials: Sequence[FoldModels]) -> None:
        self.trials = trials
        self.largest = max(trials, key=lambda trial: np.prod(trial.recipe.data.size))
        self.predict = averaged([trial.predictions for trial in trials], self.largest.frames.size)

    @cached_property
    def postprocessor(self) -> Postprocessor:
        """The post-processing that scores best on all folds together."""
        first = self.trials[0]
        choices = first.recipe.postprocess_choices(first.folds[0].dataset)
        if choices is None:
            return Postprocessor()
        channels = first.evaluation.channels
        return choose_postprocessor(self.predict, self.largest.frames, channels, choices)

    @cached_property
    def scores(self) -> SplitScores:
        return self.score(self.postprocessor, self.largest.frames)

    def score(self, postprocess: Postprocessor, frames: Frames) -> SplitScores:
        evaluation = self.trials[0].evaluation

        def predict(rows: Rows) -> torch.Tensor:
            return postprocess(self.predict(rows))

        return score_split(predict, frames, "val", evaluation.channels, evaluation.base_count)


def add_trials_that_help(
    winner: Mixture, others: Sequence[FoldModels], report: ReportProgress
) -> Mixture:
    """Add each of the other trials in turn, and keep it if the out-of-fold score gains."""
    first = winner.trials[0]
    metric = first.folds[0].metric
    sign = 1 if first.folds[0].higher_is_better else -1
    if metric not in winner.scores.metrics:  # it scores an earlier stage
        return winner
    best, best_score = winner, winner.scores.metrics[metric]
    for done, other in enumerate(others, 1):
        if other.evaluation == first.evaluation:  # the same classes, in the same order
            mixture = Mixture([*best.trials, other])
            score = mixture.score(winner.postprocessor, first.frames).metrics[metric]
            is_cheap = any(map(other.shares_encoder_with, best.trials))
            if sign * (score - best_score) > (MIN_GAIN if is_cheap else MIN_GAIN_FOR_NEW_ENCODER):
                best, best_score = mixture, score
        report("Choosing the ensemble", done, len(others))
    return best


@dataclass(frozen=True, kw_only=True)
class CrossValidated(Candidate):
    """An ensemble of fold models or, with `single`, one of them. It is validated out of fold."""

    mixture: Mixture
    single: bool

    @classmethod
    def of(cls, mixture: Mixture, recorded: dict[str, float], *, single: bool) -> Self:
        """Return the candidate. `recorded` holds the pooled metrics of the first trial."""
        first = mixture.trials[0].folds[0]
        others = "".join(f"+{trial.folds[0].trial}" for trial in mixture.trials[1:])
        identity = first.identity + ("/single" if single else others)
        fields: dict[str, Any] = vars(first) | {"identity": identity, "recorded": recorded}
        return cls(**fields, mixture=mixture, single=single)

    @property
    def members(self) -> list[int]:
        folds = [fold for trial in self.mixture.trials for fold in trial.folds]
        return [] if self.single else [fold.trial or 0 for fold in folds]

    def frames(self) -> Frames:
        return self.mixture.largest.frames

    def package(self, folder: Path) -> None:
        mixture = self.mixture
        if self.single:
            super().package(folder)
            set_postprocessor(folder, mixture.postprocessor)
            return
        package_ensemble(
            folder,
            [model for trial in mixture.trials for model in trial.saved_models()],
            size=self.frames().size,
            classes=self.dataset.classes,
            channels=mixture.trials[0].evaluation.channels,
            postprocessor=mixture.postprocessor,
        )

    def score(self, segmenter: Any, split: str) -> tuple[dict[str, float], Tables]:
        if split == "val":  # every other frame has been trained on by some member
            return self.mixture.scores.metrics, self.mixture.scores.counts
        return self.mixture.largest.folds[0].score(segmenter, split)

    def validate(
        self, segmenter: Any, report: ReportProgress, *, force: bool = False
    ) -> tuple[dict[str, float], bool]:
        self._check_members(segmenter)
        scores, tables = self.score(segmenter, "val")
        if not force:
            self.check_finds_something(tables)
        mixture = self.mixture

        def label(rows: Rows) -> list[Pixels]:
            logits = mixture.postprocessor(mixture.predict(rows))
            sizes = map(self.dataset.frame_size, rows.tolist())
            return list(map(segmenter.label_map, logits, sizes))

        native = native_metrics_of_labels(label, self.dataset, self.frames(), "val", report)
        return {self.metric: self.recorded[self.metric]} | scores | native, self.metric in scores

    def _check_members(self, segmenter: Any) -> None:
        """Raise StoppedError unless each packaged model repeats one of its stored predictions."""
        trials = self.mixture.trials
        frames = self.frames()
        fold_count = len(trials[0].folds)
        for index, fold in enumerate(trials[0].folds[: 1 if self.single else None]):
            rows = fold.frames().rows("val")
            rows = rows[[frames.present[rows].sum(1).argmax()]]  # the frame with most classes
            images = torch.from_numpy(frames.images(rows)).to(segmenter.device)
            with float32_inference():
                if self.single:
                    packaged = [segmenter.model(images).coarse_logits]
                else:
                    packaged = segmenter.model.member_logits(images)[index::fold_count]
            for trial, logits in zip(trials, packaged, strict=True):
                if _moved_share(logits.cpu(), trial.predictions(rows), frames) > MAX_MOVED_SHARE:
                    evidence = f"has a model of fold {index} that does not repeat its predictions"
                    raise trial.folds[index].not_reproduced(evidence)


def _moved_share(logits: torch.Tensor, stored: torch.Tensor, frames: Frames) -> float:
    """Return by how much two predictions of the foreground differ, from 0 to 1."""
    first, second = (average_logits([each], frames.size).exp()[:, 1:] for each in (logits, stored))
    # With nothing in the frame, the stored probabilities' lower limit would count as a difference.
    least_foreground = 0.01 * first.numel()
    return float((first - second).abs().sum() / ((first + second).sum() + least_foreground))
