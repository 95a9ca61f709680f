"""The SurgCSS recipe: its sections, their defaults, and its plan of stages."""

from collections.abc import Sequence
from typing import Any, Self

from surg.continual.protocol import Step, plan_steps
from surg.continual.schedule import StepSchedule
from surg.data.store.dataset import Dataset
from surg.engine.stage import Plan
from surg.models.settings import ModelSettings
from surg.rebalance.blend import BlendSettings
from surg.rebalance.dwf import FuseSettings
from surg.rebalance.memory import CutoutSettings
from surg.recipes.decode import DataSettings, decode_node
from surg.recipes.evaluate import PostprocessSettings, evaluation_plan
from surg.recipes.features import with_features
from surg.recipes.model_recipe import check_model
from surg.recipes.surgcss.base_recipe import ClassIncrementalRecipe
from surg.recipes.surgcss.default_preset import choose_preset
from surg.recipes.surgcss.incremental import IncrementalSettings, learning_plan
from surg.recipes.surgcss.inpaint import InpaintSettings, inpaint_plan
from surg.recipes.surgcss.memory import Memory, ReplaySettings
from surg.recipes.surgcss.presets import PRESETS
from surg.recipes.surgcss.rebalance_plan import RebalancePlanner, RebalanceSettings
from surg.training.device import Precision

# The `teach` recipe has these sections too.
DEFAULT_INCREMENTAL = IncrementalSettings(
    lr=3e-4,
    min_updates=80,
    max_updates=2000,
    backbone_lr_scale=0.05,
    classifier_lr_scale=10,
    freeze_norm=True,
    flip=False,
)
DEFAULT_MEMORY = CutoutSettings(per_class=50)
DEFAULT_BLEND = BlendSettings(
    samples=1000, mode="random", scale=1.15, flip=False, shift=0.05, colour_match=0.7
)
DEFAULT_REBALANCE = RebalanceSettings(
    epochs=3, min_updates=600, classifier_lr_scale=10, freeze_norm=True, dice=0.5, coarse_loss=True
)


class TaskSettings(DataSettings):
    task: str | None = None
    """`x-y`: x base classes, then y per step. By default the dataset's, or half then one by one."""
    class_order: tuple[str, ...] | None = None
    """Instrument names in the order of learning. Classes left out count as background."""


class SurgCSS(ClassIncrementalRecipe):
    """Trains a model step by step, and then rebalances its head on blended images."""

    pipeline = "surgcss"
    presets = PRESETS

    data: TaskSettings = TaskSettings()
    model: ModelSettings = ModelSettings()
    base: StepSchedule = StepSchedule(
        lr=3e-3, min_updates=500, max_updates=6000, flip=False, warp=0.25
    )
    incremental: IncrementalSettings = DEFAULT_INCREMENTAL
    memory: CutoutSettings = DEFAULT_MEMORY
    inpaint: InpaintSettings = InpaintSettings(count=40)
    replay: ReplaySettings = ReplaySettings()
    blend: BlendSettings = DEFAULT_BLEND
    rebalance: RebalanceSettings = DEFAULT_REBALANCE
    fuse: FuseSettings = FuseSettings()
    postprocess: PostprocessSettings = PostprocessSettings(enabled=False)

    @classmethod
    def default_preset(cls, stated: Sequence[tuple[str, Any]]) -> str:
        # A plug-in's subclass may have presets of its own.
        return choose_preset(stated) if "foundation" in cls.presets else "small"

    def steps(self, dataset: Dataset) -> list[Step]:
        default_task = None if self.data.class_order else dataset.default_task
        return plan_steps(dataset.classes, self.data.task or default_task, self.data.class_order)

    def plan(self, dataset: Dataset, precision: Precision) -> Plan:
        steps = self.steps(dataset)
        step_nodes = learning_plan(
            steps, self.model, self.base, self.incremental, self.seed, precision
        )
        nodes = step_nodes
        if self.rebalances:
            planner = RebalancePlanner(
                steps=steps,
                memory_stage=self._memory_stage,
                replay=self.replay,
                blend=self.blend,
                rebalance=self.rebalance,
                fuse=self.fuse,
                seed=self.seed,
                precision=precision,
            )
            inpaint_nodes = inpaint_plan(steps[0], self.inpaint, self.seed, precision)
            nodes = planner.plan(step_nodes, inpaint_nodes)
        evaluation = evaluation_plan(
            steps[-1].channels,
            len(steps[0].new),
            self.postprocess,
            model=step_nodes[-1],
            head=nodes[-1],
        )
        plan = [decode_node(dataset, self.data), *nodes, *evaluation]
        return with_features(plan, dataset, self.data, self.model, precision)

    def _memory_stage(self, steps: list[Step], seed: int) -> Memory:
        return Memory(steps=steps, settings=self.memory, seed=seed)

    def with_memory(self) -> Self:
        if self.rebalance.enabled:
            return self
        changes = {
            "rebalance": self.rebalance.model_copy(update={"enabled": True}),
            # The default source of backgrounds needs no training.
            "inpaint": InpaintSettings(count=self.inpaint.count),
            "replay": ReplaySettings(),
        }
        return self.model_copy(update=changes)

    def metric_names(self, dataset: Dataset) -> list[str]:
        names = self.iou_metric_names(dataset)
        if self.rebalances:
            names += self.inpaint.score.metric_names()
        return names

    def check(self) -> None:
        # Not in `plan`: pruning the cache and promoting a stored trial need no extra.
        if self.rebalances:
            self.inpaint.check_installed()
        check_model(self.model, self.data.size, self.presets)


RECIPE = SurgCSS
