"""The SurgCSS recipe, and the plan of stages that it stands for."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from surg.continual.protocol import Step, plan_steps
from surg.continual.schedule import StepSchedule
from surg.data.store.dataset import Dataset
from surg.engine.entry import CacheEntry
from surg.engine.stage import Plan
from surg.metrics.counts import Tables
from surg.models.build import DeepLabSettings, check_backbone
from surg.pipeline.recipe import Recipe
from surg.pipeline.stage import Node
from surg.rebalance.blend import BlendSettings
from surg.rebalance.dwf import FuseSettings
from surg.rebalance.memory import CutoutSettings
from surg.recipes.decode import DataSettings, decode_node
from surg.recipes.surgcss.diagnose import diagnosis_plan
from surg.recipes.surgcss.evaluate import Evaluate
from surg.recipes.surgcss.incremental import IncrementalSettings, learning_plan
from surg.recipes.surgcss.inpaint import SCORE_NODE, InpaintSettings, inpaint_plan
from surg.recipes.surgcss.memory import ReplaySettings
from surg.recipes.surgcss.package import package_model, rescore_model
from surg.recipes.surgcss.presets import PRESETS
from surg.recipes.surgcss.rebalance_plan import RebalanceSettings, Rebalancing
from surg.training.device import Precision

SUMMARY_METRICS = ("miou", "miou_instruments", "miou_old", "miou_new")


class TaskSettings(DataSettings):
    task: str | None = None
    """`x-y`: x base classes, then y per step. By default the dataset's, or half then one by one."""
    class_order: tuple[str, ...] | None = None
    """Instrument names in the order of learning. Classes left out count as background."""


class SurgCSS(Recipe):
    pipeline = "surgcss"
    presets = PRESETS

    data: TaskSettings = TaskSettings()
    model: DeepLabSettings = DeepLabSettings()
    base: StepSchedule = StepSchedule(
        lr=3e-3, min_updates=500, max_updates=6000, flip=False, warp=0.25
    )
    incremental: IncrementalSettings = IncrementalSettings(
        lr=3e-4,
        min_updates=80,
        max_updates=2000,
        backbone_lr_scale=0.05,
        classifier_lr_scale=10,
        freeze_norm=True,
        flip=False,
    )
    memory: CutoutSettings = CutoutSettings(per_class=50)
    inpaint: InpaintSettings = InpaintSettings(count=40)
    replay: ReplaySettings = ReplaySettings()
    blend: BlendSettings = BlendSettings(
        samples=1000, mode="random", scale=1.15, flip=False, shift=0.05, colour_match=0.7
    )
    rebalance: RebalanceSettings = RebalanceSettings(
        epochs=3,
        min_updates=600,
        classifier_lr_scale=10,
        freeze_norm=True,
        dice=0.5,
        coarse_loss=True,
    )
    fuse: FuseSettings = FuseSettings()

    def steps(self, dataset: Dataset) -> list[Step]:
        default_task = None if self.data.class_order else dataset.default_task
        return plan_steps(dataset.classes, self.data.task or default_task, self.data.class_order)

    def plan(self, dataset: Dataset, precision: Precision) -> Plan:
        steps = self.steps(dataset)
        learning = learning_plan(
            steps, self.model, self.base, self.incremental, self.seed, precision
        )
        inpainting = partial(inpaint_plan, steps[0], self.inpaint, self.seed, precision)
        stages = self.finish_plan(steps, learning, inpainting, precision)
        return [decode_node(dataset, self.data), *stages]

    def finish_plan(
        self,
        steps: list[Step],
        learning: Plan,
        inpainting: Callable[[], Plan],
        precision: Precision,
    ) -> Plan:
        """`learning`, with the stages that rebalance and evaluate its model."""
        plan, model = learning, learning[-1].name
        if self.rebalance.enabled:
            plan = Rebalancing(
                steps=steps,
                memory=self.memory,
                replay=self.replay,
                blend=self.blend,
                rebalance=self.rebalance,
                fuse=self.fuse,
                seed=self.seed,
                precision=precision,
            ).plan(learning, inpainting())
        evaluate = Evaluate(split="val", channels=steps[-1].channels, base_count=len(steps[0].new))
        parents = {"data": "data", "model": model, "head": plan[-1].name}
        return [*plan, Node("evaluate", evaluate, parents)]

    def metric_names(self, dataset: Dataset) -> list[str]:
        steps = self.steps(dataset)
        classes = [dataset.classes[class_id] for class_id in steps[-1].channels]
        summary = [name for name in SUMMARY_METRICS if name != "miou_new" or len(steps) > 1]
        per_class = [f"{kind}/{name}" for kind in ("iou", "share") for name in classes]
        earlier = [f"{name}_before_{when}" for name in summary for when in ("rebalance", "fusion")]
        names = [f"val/{name}" for name in summary + per_class + earlier * self.rebalance.enabled]
        return names + self.inpaint.score.metric_names() * self.rebalance.enabled

    def metrics(self, entries: Mapping[str, CacheEntry]) -> dict[str, float]:
        metrics = super().metrics(entries)
        for optional in (SCORE_NODE, "diagnose"):
            metrics |= entries[optional].metrics if optional in entries else {}
        if "rebalance" in entries:
            learned = [name for name in entries if name.startswith(("base", "incremental"))][-1]
            for stage, when in ((learned, "rebalance"), ("rebalance", "fusion")):
                metrics |= {
                    f"{name}_before_{when}": value
                    for name, value in entries[stage].metrics.items()
                    if name.removeprefix("val/") in SUMMARY_METRICS
                }
        return metrics

    def old_and_new(self, dataset: Dataset) -> tuple[Sequence[int], Sequence[int]]:
        first, *later = self.steps(dataset)
        return first.new, [class_id for step in later for class_id in step.new]

    def diagnosis(self, dataset: Dataset, plan: Plan) -> Plan:
        return diagnosis_plan(dataset, plan)

    def package(self, entries: Mapping[str, CacheEntry], dataset: Dataset, folder: Path) -> None:
        package_model(self.plan(dataset, "float32")[-1], entries, dataset, self.data.size, folder)

    def score_packaged(
        self, segmenter: Any, entries: Mapping[str, CacheEntry], dataset: Dataset, split: str
    ) -> tuple[dict[str, float], Tables]:
        return rescore_model(segmenter, self.plan(dataset, "float32")[-1], entries, split)

    def check(self) -> None:
        # Not in `plan`: pruning the cache and promoting a stored trial need no extra.
        if self.rebalance.enabled:
            self.inpaint.check_installed()
        # timm takes seconds to load, and a preset's backbone is known to work.
        known = {DeepLabSettings().backbone, *(p.get("model.backbone") for p in PRESETS.values())}
        if self.model.backbone not in known:
            check_backbone(self.model.backbone)


RECIPE = SurgCSS
