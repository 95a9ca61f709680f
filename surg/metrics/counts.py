"""An evaluation's counts per video: enough to score it again on any choice of videos."""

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
from surg.metrics.frame_iou import RATIOS, Terms, overlaps, term_names

COUNTS_FILE = "counts.safetensors"  # of an `evaluate` stage

Tables = Mapping[str, NDArray[Any]]  # each with a row per video
# … × videos × ratios × (numerator, denominator, support). A score is the mean of the ratios that
# have support, each summed over the videos first.
Ratios = NDArray[np.float64]


def ratio_score(summed: Ratios) -> NDArray[np.float64]:
    """In percent, from ratios summed over videos. NaN where none has support."""
    above, below, support = np.moveaxis(summed, -1, 0)
    scored = support > 0
    ratios = np.divide(above, below, out=np.zeros(above.shape), where=scored)
    count = scored.sum(-1)
    return np.where(count > 0, 100 * ratios.sum(-1) / np.maximum(count, 1), np.nan)


@dataclass(frozen=True, kw_only=True)
class VideoCounts:
    names: Sequence[str]  # of the classes, background first
    old: Sequence[int]  # ids of the base step's instruments
    new: Sequence[int]  # and of those added since
    videos: Sequence[int]  # the dataset's numbers, which all folds share
    # Always `overlaps` (shared, true and predicted pixels × classes); for RoSIS also `terms`,
    # `oracle_terms` and `existence` (present × found).
    tables: Tables

    @classmethod
    def of(
        cls, counted: Tables, names: Sequence[str], old: Sequence[int], new: Sequence[int]
    ) -> Self:
        """From what an `evaluate` stage counts: `videos`, `confusion`, and any further tables."""
        tables = dict(counted)
        videos, tables["overlaps"] = tables.pop("videos"), overlaps(tables.pop("confusion"))
        return cls(names=names, old=old, new=new, videos=videos.tolist(), tables=tables)

    def ratios(self, metric: str) -> Ratios | None:
        """For a name such as `miou` or `iou/hook`. None if it does not follow from these counts."""
        kind, _, rest = metric.partition("/")
        if kind == "oracle":
            return self._over_frames(self.tables.get("oracle_terms"), rest)
        if kind.startswith("existence_") and "existence" in self.tables:
            cells = self.tables["existence"]
            among = cells[:, :, 1] if kind == "existence_precision" else cells[:, 1]
            return _ratios(cells[:, 1, 1:], among.sum(1, keepdims=True))
        groups = class_groups(self.old, self.new)
        groups["iou"] = groups["share"] = [self.names.index(rest)] if rest in self.names else []
        if not (ids := groups.get(kind)):
            return self._over_frames(self.tables.get("terms"), metric)
        shared, true, predicted = np.moveaxis(self.tables["overlaps"], 1, 0)
        if kind == "share":
            return _ratios(predicted[:, ids], predicted.sum(1, keepdims=True))
        counted = np.zeros((len(self.names), 1))  # so that trials on other classes keep the shape
        counted[ids] = 1
        return _ratios(shared, true + predicted - shared, true) * counted

    def _over_frames(self, terms: Terms | None, metric: str) -> Ratios | None:
        keys = term_names(self.names)
        if terms is None or metric not in (*keys, "mc_iou"):
            return None
        chosen = terms[:, len(RATIOS) :] if metric == "mc_iou" else terms[:, [keys.index(metric)]]
        return _ratios(chosen[..., 0], chosen[..., 1])

    def on(self, videos: Sequence[int]) -> Self:
        """The same counts among more videos, in ascending order, of which the others hold none."""
        if list(videos) == list(self.videos):
            return self
        tables = {}
        for name, table in self.tables.items():
            tables[name] = np.zeros((len(videos), *table.shape[1:]), table.dtype)
            tables[name][np.searchsorted(videos, self.videos)] = table
        return replace(self, videos=videos, tables=tables)

    def pack(self) -> str:
        """As short text, which a sweep's record keeps after the cache has let the stage go."""
        facts = {name: list(getattr(self, name)) for name in ("names", "old", "new", "videos")}
        tables = save({name: np.ascontiguousarray(table) for name, table in self.tables.items()})
        return base64.b64encode(zlib.compress(json.dumps(facts).encode() + b"\n" + tables)).decode()

    @classmethod
    def unpack(cls, text: str) -> Self:
        facts, _, tables = zlib.decompress(base64.b64decode(text)).partition(b"\n")
        return cls(**json.loads(facts), tables=load(tables))


def _ratios(
    above: NDArray[Any], below: NDArray[Any], support: NDArray[Any] | None = None
) -> Ratios:
    return np.stack([above, below, below if support is None else support], -1, dtype=float)
