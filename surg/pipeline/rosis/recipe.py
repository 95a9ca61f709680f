"""The RoSIS recipe."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from surg.data.store import Dataset
from surg.metrics.counts import Tables
from surg.pipeline.cache import Entry
from surg.pipeline.decode import DataSettings
from surg.pipeline.recipe import Recipe
from surg.pipeline.rosis.package import package_model, rescore_model
from surg.pipeline.rosis.planner import CROSS, CROSS_SHARED, Planner
from surg.pipeline.rosis.presets import PRESETS
from surg.pipeline.rosis.settings import (
    CombineSettings,
    EvaluateSettings,
    PromptSettings,
    TrainSettings,
)
from surg.pipeline.stage import Plan
from surg.rosis.architecture import ModelSettings
from surg.rosis.encoders import check_swin
from surg.rosis.scoring import metric_names
from surg.training.device import Precision


class RoSIS(Recipe):
    pipeline = "rosis"
    presets = PRESETS

    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    prompts: PromptSettings = PromptSettings()
    train: TrainSettings = TrainSettings(
        lr=5e-4,
        encoder_lr_scale=0.3,
        text_lr_scale=0.3,
        weight_decay=0.01,
        batch_size=4,
        epochs=0,
        min_updates=1800,
        clip_norm=1.0,
        mask_weight=5.0,
    )
    predict: PromptSettings = PromptSettings()
    """Wording for inference alone, over that of `prompts`. Changing it trains nothing."""
    combine: CombineSettings = CombineSettings()
    evaluate: EvaluateSettings = EvaluateSettings()

    def plan(self, dataset: Dataset, precision: Precision) -> Plan:
        return Planner(self, dataset).plan(precision)

    def metric_names(self, dataset: Dataset) -> list[str]:
        split, cross = self.evaluate.split, Planner(self, dataset).cross
        names = [f"{split}/{name}" for name in metric_names(dataset.classes)]
        if cross is not None:
            prefixes = (
                f"{node.removesuffix('-evaluate')}/{split}" for node in (CROSS, CROSS_SHARED)
            )
            names += [f"{at}/{name}" for at in prefixes for name in metric_names(cross.classes)]
        return names

    def metrics(self, entries: Mapping[str, Entry]) -> dict[str, float]:
        return super().metrics(entries) | {
            f"{node.removesuffix('-evaluate')}/{name}": value
            for node in (CROSS, CROSS_SHARED)
            if node in entries
            for name, value in entries[node].metrics.items()
        }

    def package(self, entries: Mapping[str, Entry], dataset: Dataset, folder: Path) -> None:
        package_model(Planner(self, dataset), entries["train"], folder)

    def recount(
        self, segmenter: Any, entries: Mapping[str, Entry], dataset: Dataset, split: str
    ) -> tuple[dict[str, float], Tables]:
        return rescore_model(segmenter, entries["data"], dataset, split, self.evaluate.rules)

    def check(self) -> None:
        # timm takes seconds to load, and a preset's Swin is known to work.
        known = {ModelSettings().swin, *(preset.get("model.swin") for preset in PRESETS.values())}
        if self.model.swin not in known:
            check_swin(self.model.swin)


RECIPE = RoSIS
