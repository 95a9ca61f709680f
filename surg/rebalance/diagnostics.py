"""Writes the figures and tables that show why a class-incremental model scores as it does."""

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from surg.continual.plots import (
    PlotClasses,
    draw_confusion,
    draw_feature_tsne,
    draw_forgetting,
    draw_head_bias,
    draw_weight_tsne,
)
from surg.continual.scoring import SCORING_BATCH, Predictor
from surg.data.readers.tables import write_table
from surg.data.store.frames import Frames
from surg.engine.entry import Curves
from surg.metrics.confusion import Counts, iou_metrics
from surg.metrics.embedding import Points, separation, tsne
from surg.metrics.forgetting import forgetting
from surg.models.network import Decoder
from surg.rebalance.regions import choose_regions, region_features
from surg.training.device import float32_inference

# Metric → the title of its column in sources.csv.
SOURCE_COLUMNS = {
    "miou_old": "Old",
    "miou_new": "New",
    "miou": "All",
    "miou_instruments": "All without background",
}


class DiagnosticsWriter:
    """Writes files into `folder`, and collects the numbers behind them in `metrics` and `curves`.

    Where a method takes `heads`, they are named by their titles, and the final head comes last.
    """

    def __init__(
        self, folder: Path, frames: Frames, split: str, channels: Sequence[int], base_count: int
    ) -> None:
        self.metrics: dict[str, float] = {}
        self.curves: Curves = {}
        self._folder = folder
        self._frames = frames
        self._split = split
        self._channels = channels
        self._base_count = base_count
        self._names = [frames.classes[class_id] for class_id in channels]
        self._classes = PlotClasses(channels, self._names, base_count)

    def write_source_scores(self, sources: NDArray[np.str_], confusion: Counts) -> None:
        """Score each data source on its own videos.

        `sources` has each video's source, and `confusion` is videos × truth × prediction.
        """
        old = self._channels[1 : 1 + self._base_count]
        new = self._channels[1 + self._base_count :]
        rows = []
        for source in sorted(set(sources.tolist())):
            by_video = confusion[sources == source]
            scores = iou_metrics(by_video.sum(0), self._frames.classes, old, new)
            for name in SOURCE_COLUMNS:
                if name in scores:
                    self.metrics[f"{self._split}/source/{source}/{name}"] = scores[name]
            cells = [scores.get(name, np.nan) for name in SOURCE_COLUMNS]
            rows.append([source, len(by_video), *cells])
        header = ["source", "videos", *SOURCE_COLUMNS.values()]
        write_table(self._folder / "sources.csv", header, rows)

    def write_confusion(self, confusion: Counts) -> None:
        """Write the learned classes' part of a confusion matrix (truth × prediction)."""
        learned = confusion[np.ix_(self._channels, self._channels)]
        draw_confusion(self._folder / "confusion.png", self._classes, learned)
        rows = [[name, *row] for name, row in zip(self._names, learned.tolist(), strict=True)]
        write_table(self._folder / "confusion.csv", ["true \\ predicted", *self._names], rows)

    def write_forgetting(
        self, step_metrics: Sequence[Mapping[str, float]], rebalanced: Mapping[str, float] | None
    ) -> None:
        """Write each class's IoU after each step and after any rebalancing, and what it lost."""
        columns = {f"step {number}": metrics for number, metrics in enumerate(step_metrics)}
        if rebalanced is not None:
            columns["rebalanced"] = rebalanced
        instruments = self._names[1:]
        iou_names = [f"val/iou/{name}" for name in instruments]
        ious = np.array(  # columns × instruments
            [[metrics.get(name, np.nan) for name in iou_names] for metrics in columns.values()]
        )
        lost = forgetting(ious)  # columns × instruments

        for name, by_step in zip(instruments, lost.T.tolist(), strict=True):
            curve = [(step, value) for step, value in enumerate(by_step) if not np.isnan(value)]
            if curve:
                self.curves[f"val/forgetting_by_step/{name}"] = curve
                self.metrics[f"val/forgetting/{name}"] = curve[-1][1]
        # The last step's classes have had no later step in which to be forgotten.
        learned_earlier = ~np.isnan(lost[len(step_metrics) - 1])
        if learned_earlier.any():
            self.metrics["val/mean_forgetting"] = float(lost[-1, learned_earlier].mean())

        draw_forgetting(self._folder / "forgetting.png", self._classes, list(columns), ious, lost)
        header = ["class", *(f"IoU, {title}" for title in columns), "points lost"]
        table = np.vstack([ious, lost[-1]]).T.tolist()
        rows = [[name, *row] for name, row in zip(instruments, table, strict=True)]
        write_table(self._folder / "forgetting.csv", header, rows)

    def write_head_bias(self, heads: Mapping[str, Decoder]) -> None:
        """Write statistics of each class's classifier weights, and a t-SNE plot of the weights."""
        weights = {}  # each classes × features
        biases = {}
        for title, head in heads.items():
            classifier = head.classifier.state_dict()
            weights[title] = _to_numpy(classifier["weight"].flatten(1))
            biases[title] = _to_numpy(classifier["bias"])
        statistics = {
            "mean weight": {title: rows.mean(1) for title, rows in weights.items()},
            "weight norm": {title: np.linalg.norm(rows, axis=1) for title, rows in weights.items()},
            "bias": biases,
        }
        draw_head_bias(self._folder / "head_bias.png", self._classes, statistics)
        columns = {
            f"{statistic}, {title}": values.tolist()
            for statistic, by_head in statistics.items()
            for title, values in by_head.items()
        }
        rows = zip(self._names, *columns.values(), strict=True)
        write_table(self._folder / "head_bias.csv", ["class", *columns], rows)

        # One embedding for all heads, since positions in separate ones cannot be compared.
        points = tsne(np.concatenate(list(weights.values())))
        points_by_head = points.reshape(len(heads), -1, 2)  # heads × classes × 2
        draw_weight_tsne(self._folder / "head_tsne.png", self._classes, points_by_head)

    def write_feature_tsne(
        self, heads: Mapping[str, Decoder], make_predictor: Callable[[Decoder], Predictor]
    ) -> None:
        """Plot a t-SNE of instrument features for each head, and score how well classes part."""
        chosen = choose_regions(self._frames, self._split, self._channels[1:])  # frames × classes
        if not chosen.any():
            return
        _rows, class_ids = chosen.nonzero()
        channels = np.array([self._channels.index(class_id) for class_id in class_ids])
        suffixes = ["_before_rebalance", ""] if len(heads) > 1 else [""]
        panels = {}
        for (title, head), suffix in zip(heads.items(), suffixes, strict=True):
            # Without a classifier, the head's "logits" are its features.
            feature_head = copy.deepcopy(head)
            feature_head.set_submodule("classifier", torch.nn.Identity())
            points = tsne(self._region_vectors(make_predictor(feature_head), chosen))
            scores = separation(points, channels)
            for name, value in scores.items():
                self.metrics[f"{self._split}/tsne_{name}{suffix}"] = value
            caption = "   ".join(f"{name.upper()} {value:,.2f}" for name, value in scores.items())
            panels[f"{title}\n{caption}".strip()] = points
        draw_feature_tsne(self._folder / "feature_tsne.png", self._classes, channels, panels)

    def _region_vectors(self, compute_features: Predictor, chosen: NDArray[np.bool_]) -> Points:
        """Return the mean feature of each chosen region, as regions × features."""
        rows = np.flatnonzero(chosen.any(1))
        vectors = []
        with float32_inference():
            for start in range(0, len(rows), SCORING_BATCH):
                batch = rows[start : start + SCORING_BATCH]
                features = compute_features(batch)  # batch × features × height/4 × width/4
                masks = torch.from_numpy(self._frames.masks(batch)).to(features.device)
                regions = torch.from_numpy(chosen[batch]).to(features.device)
                vectors.append(region_features(features, masks, regions))
        return _to_numpy(torch.cat(vectors))


def _to_numpy(tensor: torch.Tensor) -> Points:
    return tensor.double().cpu().numpy()
