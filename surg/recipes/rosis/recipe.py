"""The RoSIS recipe."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from surg.data.phantom import find_dataset
from surg.data.store.dataset import Dataset
from surg.engine.entry import CacheEntry
from surg.engine.stage import Plan
from surg.inference.bundle import write_bundle
from surg.metrics.counts import Tables
from surg.recipes.decode import open_frames
from surg.recipes.rosis.planner import CROSS, CROSS_SHARED, RoSISPlanner
from surg.recipes.rosis.presets import PRESETS
from surg.recipes.rosis.settings import RoSISSettings
from surg.rosis import packaging
from surg.rosis.architecture import PromptModelSettings
from surg.rosis.encoders import check_swin_name
from surg.rosis.scoring import metric_names, score_segmenter
from surg.training.device import Precision


class RoSIS(RoSISSettings):
    """Trains and scores a text-prompted model: RoSIS or one of its baselines."""

    pipeline = "rosis"
    main_metric = "val/isi_iou"
    presets = PRESETS

    def plan(self, dataset: Dataset, precision: Precision) -> Plan:
        return RoSISPlanner(self, dataset).plan(precision)

    def metric_names(self, dataset: Dataset) -> list[str]:
        split = self.evaluate.split
        names = [f"{split}/{name}" for name in metric_names(dataset.classes)]
        if self.evaluate.cross_data:
            cross_names = metric_names(find_dataset(self.evaluate.cross_data).classes)
            for prefix in (CROSS, CROSS_SHARED):
                names += [f"{prefix}/{split}/{name}" for name in cross_names]
        return names

    def metrics(self, entries: Mapping[str, CacheEntry]) -> dict[str, float]:
        metrics = super().metrics(entries)
        for prefix in (CROSS, CROSS_SHARED):
            if entry := entries.get(f"{prefix}-evaluate"):
                metrics |= {f"{prefix}/{name}": value for name, value in entry.metrics.items()}
        return metrics

    def package(self, entries: Mapping[str, CacheEntry], dataset: Dataset, folder: Path) -> None:
        """Package the model with the prompts and thresholds that its trial was scored with."""
        planner = RoSISPlanner(self, dataset)
        prompt_set, names = planner.prompt_set, planner.class_names
        locations = prompt_set.class_prompts(names, "location").rows if planner.refine else ()
        metadata = packaging.segmenter_metadata(
            size=self.data.size,
            class_ids=planner.class_ids(dataset),
            first_pass_prompts=prompt_set.first_pass_prompts(names, planner.first_pass_kinds),
            location_prompts=locations,
            rule=planner.rule,
        )
        packaging.copy_trained_model(entries["train"], folder)
        write_bundle(
            folder,
            classes=dataset.classes,
            code=packaging.inference_modules(),
            requirements=packaging.REQUIREMENTS,
            facts=metadata,
        )

    def score_packaged(
        self, segmenter: Any, entries: Mapping[str, CacheEntry], dataset: Dataset, split: str
    ) -> tuple[dict[str, float], Tables]:
        frames = open_frames(entries)
        scores = score_segmenter(segmenter, dataset, frames, split, self.evaluate.rules)
        return scores.metrics_under(split), scores.counts

    def check(self) -> None:
        # timm takes seconds to import, so the presets' Swins, which are known to exist, skip it.
        known = {preset.get("model.swin") for preset in PRESETS.values()}
        known.add(PromptModelSettings().swin)
        if self.model.swin not in known:
            check_swin_name(self.model.swin)


RECIPE = RoSIS
