"""The RoSIS recipe."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from surg.data.phantom import find_dataset
from surg.data.store.dataset import Dataset
from surg.engine.entry import CacheEntry
from surg.engine.stage import Plan
from surg.metrics.counts import Tables
from surg.recipes.rosis.package import package_model, rescore_model
from surg.recipes.rosis.planner import CROSS, CROSS_SHARED, Planner
from surg.recipes.rosis.presets import PRESETS
from surg.recipes.rosis.settings import Sections
from surg.rosis.architecture import PromptModelSettings
from surg.rosis.encoders import check_swin
from surg.rosis.scoring import metric_names
from surg.training.device import Precision


class RoSIS(Sections):
    pipeline = "rosis"
    presets = PRESETS

    def plan(self, dataset: Dataset, precision: Precision) -> Plan:
        return Planner(self, dataset).plan(precision)

    def metric_names(self, dataset: Dataset) -> list[str]:
        split = self.evaluate.split
        names = [f"{split}/{name}" for name in metric_names(dataset.classes)]
        if other := self.evaluate.cross_data:
            across = metric_names(find_dataset(other).classes)
            names += [f"{at}/{split}/{name}" for at in (CROSS, CROSS_SHARED) for name in across]
        return names

    def metrics(self, entries: Mapping[str, CacheEntry]) -> dict[str, float]:
        return super().metrics(entries) | {
            f"{at}/{name}": value
            for at in (CROSS, CROSS_SHARED)
            if f"{at}-evaluate" in entries
            for name, value in entries[f"{at}-evaluate"].metrics.items()
        }

    def package(self, entries: Mapping[str, CacheEntry], dataset: Dataset, folder: Path) -> None:
        package_model(Planner(self, dataset), entries["train"], folder)

    def score_packaged(
        self, segmenter: Any, entries: Mapping[str, CacheEntry], dataset: Dataset, split: str
    ) -> tuple[dict[str, float], Tables]:
        return rescore_model(segmenter, entries["data"], dataset, split, self.evaluate.rules)

    def check(self) -> None:
        # timm takes seconds to load, and a preset's Swin is known to work.
        known = {
            PromptModelSettings().swin,
            *(preset.get("model.swin") for preset in PRESETS.values()),
        }
        if self.model.swin not in known:
            check_swin(self.model.swin)


RECIPE = RoSIS
