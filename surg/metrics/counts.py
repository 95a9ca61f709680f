"""An evaluation's counts per video, from which it can be scored again on any subset of videos."""

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save

from surg.metrics.confusion import class_groups
from surg.metrics.frame_iou import FRAME_METRICS, Terms, overlaps, term_names

COUNTS_FILE = "counts.safetensors"  # an output of every `evaluate` stage

Tables = Mapping[str, NDArray[Any]]  # each has a row per video
# … × videos × ratios × (numerator, denominator, support). To get a score, sum over the videos, then
# average the ratios that have support. For mIoU, each class is one ratio: intersection over union.
Ratios = NDArray[np.float64]


def ratio_score(summed: Ratios) -> NDArray[np.float64]:
    """Return the mean ratio in percent, or NaN where no ratio has support.

    `summed` is … × ratios × 3, already summed over the videos.
    """
    numerator, denominator, support = np.moveaxis(summed, -1, 0)
    scored = support > 0
    ratios = np.divide(numerator, denominator, out=np.zeros(numerator.shape), where=scored)
    count = scored.sum(-1)
    return np.where(count > 0, 100 * ratios.sum(-1) / np.maximum(count, 1), np.nan)


@dataclass(frozen=True, kw_only=True)
class VideoCounts:
    """The counts of one evaluation, with the classes and videos that they refer to."""

    names: Sequence[str]  # class names, background first
    old: Sequence[int]  # ids of the base step's instruments
    new: Sequence[int]  # ids of the instruments added since
    videos: Sequence[int]  # the dataset's video numbers, which are the same in every fold
    # Always `overlaps` (intersection, true and predicted pixels × classes). `segment` adds `terms`,
    # and RoSIS also `oracle_terms` and `existence` (truly present × predicted present).
    tables: Tables

    @classmethod
    def of(
        cls, stage_tables: Tables, names: Sequence[str], old: Sequence[int], new: Sequence[int]
    ) -> Self:
        """Build from an `evaluate` stage's tables: `videos`, `confusion`, and any others."""
        tables = dict(stage_tables)
        videos = tables.pop("videos").tolist()
        tables["overlaps"] = overlaps(tables.pop("confusion"))
        return cls(names=names, old=old, new=new, videos=videos, tables=tables)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Pool the counts of evaluations on different videos."""
        videos = np.concatenate([part.videos for part in parts])
        order = videos.argsort()
        tables = {
            name: np.concatenate([part.tables[name] for part in parts])[order]
            for name in parts[0].tables
        }
        return replace(parts[0], videos=videos[order].tolist(), tables=tables)

    @property
    def only_background(self) -> bool:
        """Whether the model predicted no other class, though the frames show one."""
        _intersection, true, predicted = self.tables["overlaps"].sum(0)
        return bool(true[1:].any() and not predicted[1:].any())

    def ratios(self, metric: str) -> Ratios | None:
        """Return the videos × ratios × 3 array behind a metric such as `miou` or `iou/hook`.

        Returns None if the metric cannot be computed from these counts.
        """
        prefix, _, suffix = metric.partition("/")
        if prefix == "oracle":
            return self._frame_metric_ratios(self.tables.get("oracle_terms"), suffix)
        if prefix.startswith("existence_") and "existence" in self.tables:
            return self._existence_ratios(prefix)

        groups = class_groups(self.old, self.new)
        groups["dice"] = groups["miou"]
        if suffix in self.names:
            groups["iou"] = groups["dice"] = groups["share"] = [self.names.index(suffix)]
        class_ids = groups.get(prefix)
        if not class_ids:
            return self._frame_metric_ratios(self.tables.get("terms"), metric)

        # Each is videos × classes.
        intersection, true, predicted = np.moveaxis(self.tables["overlaps"], 1, 0)
        if prefix == "share":
            return _stack_ratios(predicted[:, class_ids], predicted.sum(1, keepdims=True))
        # Other classes are zeroed, not dropped, so that trials on different classes can be stacked.
        included = np.zeros((len(self.names), 1))
        included[class_ids] = 1
        if prefix == "dice":
            return _stack_ratios(2 * intersection, true + predicted, support=true) * included
        union = true + predicted - intersection
        return _stack_ratios(intersection, union, support=true) * included

    def _existence_ratios(self, metric: str) -> Ratios:
        confusion = self.tables["existence"]  # videos × 2 × 2
        true_positives = confusion[:, 1, 1:]
        positives = confusion[:, :, 1] if metric == "existence_precision" else confusion[:, 1]
        return _stack_ratios(true_positives, positives.sum(1, keepdims=True))

    def _frame_metric_ratios(self, terms: Terms | None, metric: str) -> Ratios | None:
        names = term_names(self.names)
        if terms is None or metric not in (*names, "mc_iou"):
            return None
        per_class = terms[:, len(FRAME_METRICS) :]
        selected = per_class if metric == "mc_iou" else terms[:, [names.index(metric)]]
        return _stack_ratios(selected[..., 0], selected[..., 1])

    def reindex(self, videos: Sequence[int]) -> Self:
        """Return these counts with a row for each of `videos`; the added rows are zero.

        `videos` must be in ascending order, and include all of `self.videos`.
        """
        if list(videos) == list(self.videos):
            return self
        rows = np.searchsorted(videos, self.videos)
        tables = {}
        for name, table in self.tables.items():
            tables[name] = np.zeros((len(videos), *table.shape[1:]), table.dtype)
            tables[name][rows] = table
        return replace(self, videos=videos, tables=tables)

    def pack(self) -> str:
        """Serialise to short text, which a sweep stores because the cache may evict the stage."""
        header = {name: list(getattr(self, name)) for name in ("names", "old", "new", "videos")}
        tables = save({name: np.ascontiguousarray(table) for name, table in self.tables.items()})
        compressed = zlib.compress(json.dumps(header).encode() + b"\n" + tables)
        return base64.b64encode(compressed).decode()

    @classmethod
    def unpack(cls, text: str) -> Self:
        content = zlib.decompress(base64.b64decode(text))
        header, _, tables = content.partition(b"\n")
        return cls(**json.loads(header), tables=load(tables))


def _stack_ratios(
    numerator: NDArray[Any], denominator: NDArray[Any], support: NDArray[Any] | None = None
) -> Ratios:
    if support is None:
        support = denominator
    return np.stack([numerator, denominator, support], -1, dtype=float)
