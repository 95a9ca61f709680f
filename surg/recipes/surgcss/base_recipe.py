"""The base class of recipes whose plans end in the SurgCSS `evaluate` stage."""

import shutil
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from surg.continual.protocol import Step
from surg.data.store.dataset import Dataset
from surg.engine.entry import CacheEntry
from surg.engine.stage import Plan
from surg.recipes.model_recipe import ModelRecipe
from surg.recipes.surgcss.diagnose import diagnose_node
from surg.recipes.surgcss.incremental import IncrementalSettings, is_step_node
from surg.recipes.surgcss.inpaint import SCORE_NODE
from surg.recipes.surgcss.rebalance_plan import RebalanceSettings
from surg.recipes.surgcss.ridge import SUMS_FILE

SUMMARY_METRICS = ("miou", "miou_instruments", "miou_old", "miou_new")


class ClassIncrementalRecipe(ModelRecipe):
    """Reads metrics from the finished stages. A subclass adds the sections and plan."""

    if TYPE_CHECKING:  # as fields here, they would come before a subclass's other sections
        incremental: IncrementalSettings
        rebalance: RebalanceSettings

    @property
    def rebalances(self) -> bool:
        """Return whether the plan rebalances. Ridge has no memory, and balances classes itself."""
        return self.rebalance.enabled and not self.incremental.is_ridge

    @abstractmethod
    def steps(self, dataset: Dataset) -> list[Step]:
        """Return the task's steps, starting with the base step."""

    @abstractmethod
    def with_memory(self) -> Self:
        """Return this recipe, changed if need be so that it plans `memory` and `inpaint`."""

    def iou_metric_names(self, dataset: Dataset) -> list[str]:
        """Return the names of the model's own scores, for `metric_names`."""
        steps = self.steps(dataset)
        classes = [dataset.classes[class_id] for class_id in steps[-1].channels]
        summary = [name for name in SUMMARY_METRICS if name != "miou_new" or len(steps) > 1]
        names = summary + [f"{kind}/{name}" for kind in ("iou", "share") for name in classes]
        if self.rebalances:
            for name in summary:
                names += [f"{name}_before_rebalance", f"{name}_before_fusion"]
        return [f"val/{name}" for name in names]

    def metrics(self, entries: Mapping[str, CacheEntry]) -> dict[str, float]:
        """Return the final scores, and the mean IoUs before rebalancing and before fusion."""
        metrics = super().metrics(entries)
        for optional_node in (SCORE_NODE, "diagnose"):
            if optional_node in entries:
                metrics |= entries[optional_node].metrics
        if "rebalance" in entries:
            last_step = [name for name in entries if is_step_node(name)][-1]
            metrics |= _summary_metrics(entries[last_step], "_before_rebalance")
            metrics |= _summary_metrics(entries["rebalance"], "_before_fusion")
        return metrics

    def package(self, entries: Mapping[str, CacheEntry], dataset: Dataset, folder: Path) -> None:
        super().package(entries, dataset, folder)
        if self.incremental.is_ridge:
            _stage, parents = self.evaluation(dataset)
            shutil.copyfile(entries[parents["model"]].path(SUMS_FILE), folder / SUMS_FILE)

    def old_and_new(self, dataset: Dataset) -> tuple[Sequence[int], Sequence[int]]:
        base_step, *later_steps = self.steps(dataset)
        return base_step.new, [class_id for step in later_steps for class_id in step.new]

    def diagnosis(self, dataset: Dataset, plan: Plan) -> Plan:
        return [diagnose_node(dataset, plan)]


def _summary_metrics(entry: CacheEntry, suffix: str) -> dict[str, float]:
    """Return a stage's mean IoUs, with `suffix` added to their names."""
    return {
        name + suffix: value
        for name, value in entry.metrics.items()
        if name.removeprefix("val/") in SUMMARY_METRICS
    }
