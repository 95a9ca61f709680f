"""The `teach` recipe, which `--from MODEL` makes of a SurgCSS recipe."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from surg.continual.method import Method
from surg.continual.methods import find_method
from surg.continual.methods.ridge import Ridge
from surg.continual.protocol import Step
from surg.continual.schedule import StepSchedule
from surg.data.store.dataset import Dataset
from surg.engine.dotted_keys import Values, top_level_name
from surg.engine.entry import CacheEntry
from surg.engine.stage import Plan
from surg.errors import UserError
from surg.pipeline.loading import build_recipe
from surg.pipeline.stage import Node
from surg.rebalance.blend import BlendSettings
from surg.rebalance.dwf import FuseSettings
from surg.rebalance.memory import CutoutSettings
from surg.recipes.decode import decode_node
from surg.recipes.evaluate import PostprocessSettings, evaluation_plan
from surg.recipes.features import insert_features
from surg.recipes.surgcss.base_recipe import ClassIncrementalRecipe
from surg.recipes.surgcss.incremental import IncrementalSettings, incremental_nodes
from surg.recipes.surgcss.presets import PRESETS
from surg.recipes.surgcss.rebalance_plan import RebalancePlanner, RebalanceSettings
from surg.recipes.surgcss.recipe import (
    DEFAULT_BLEND,
    DEFAULT_INCREMENTAL,
    DEFAULT_MEMORY,
    DEFAULT_REBALANCE,
)
from surg.recipes.teach.stages import (
    ExtendMemory,
    InheritBackgrounds,
    InheritFeatures,
    InheritModel,
    InheritRidgeModel,
    ParentPostprocess,
)
from surg.recipes.teach.user_code import load_parent_classes
from surg.settings import Settings, as_base_settings
from surg.training.device import Precision

# SurgCSS settings that teaching lacks: they belong to the parent's training, or need its frames.
SURGCSS_ONLY_SECTIONS = ("model", "base", "inpaint", "replay")
SURGCSS_ONLY_KEYS = ("data.task", "data.class_order")
FIXED_BY_PARENT = "With --from, the parent model determines {}. Leave it out."

RETENTION = "val/retention"
PARENT_SUFFIX = "_before_teaching"

Digest = Annotated[str, Field(pattern="^([0-9a-f]{64})?$")]


class ParentSettings(Settings):
    name: str = ""
    """The parent model's name on the model card."""
    size: tuple[int, int] = (0, 0)
    """The height and width at which it works."""
    known: tuple[int, ...] = ()
    """The ids of its instruments, in the order of its channels."""
    new: tuple[int, ...] = ()
    """The ids of the instruments that it is to learn."""
    backbone: Digest = ""
    """The digest of its backbone's weights."""
    frozen: bool = False
    """Whether its backbone is frozen."""
    head: Digest = ""
    """The digest of its head's weights."""
    code: Digest = ""
    """The digest of its encoder's and decoder's code, if that is the user's own."""
    cutouts: Digest = ""
    """The digest of its stored cut-outs."""
    backgrounds: Digest = ""
    """The digest of its stored backgrounds."""
    sums: Digest = ""
    """The digest of its sums, if it was fitted by `ridge`. It then has no other memory."""
    postprocess: ParentPostprocess = ParentPostprocess()


def _without_surgcss_only(values: Values) -> Values:
    """Return the values that teaching has settings for."""
    return {
        key: value
        for key, value in values.items()
        if key not in SURGCSS_ONLY_KEYS and top_level_name(key) not in SURGCSS_ONLY_SECTIONS
    }


class Teach(ClassIncrementalRecipe):
    """Trains one incremental step from a promoted model, and then rebalances as SurgCSS does."""

    pipeline = "teach"
    converts_from = "surgcss"
    presets = {name: _without_surgcss_only(values) for name, values in PRESETS.items()}  # noqa: RUF012

    incremental: IncrementalSettings = DEFAULT_INCREMENTAL
    memory: CutoutSettings = DEFAULT_MEMORY
    blend: BlendSettings = DEFAULT_BLEND
    rebalance: RebalanceSettings = DEFAULT_REBALANCE
    fuse: FuseSettings = FuseSettings()
    postprocess: PostprocessSettings = PostprocessSettings(enabled=False)
    parent: ParentSettings = ParentSettings()  # filled in by `--from`

    @classmethod
    def default_preset(cls, stated: Sequence[tuple[str, Any]]) -> str:
        """Return the preset that suits the parent's encoder."""
        return "foundation" if ("parent.frozen", True) in stated else "small"

    @classmethod
    def migrate_values(cls, values: Values) -> Values:
        """Drop the settings that only SurgCSS has. Release 0.1.0 stored them for teaching too.

        Raises:
            UserError: One of them differs from its default, so it was meant to have an effect.
        """
        remaining = _without_surgcss_only(values)
        dropped = {key: value for key, value in values.items() if key not in remaining}
        if not dropped:
            return values

        given = build_recipe("surgcss", dropped).model_dump()
        default = build_recipe("surgcss", {}).model_dump()
        changed = [f"{name}.*" for name in SURGCSS_ONLY_SECTIONS if given[name] != default[name]]
        changed += [key for key in SURGCSS_ONLY_KEYS if dropped.get(key)]
        if changed:
            raise UserError(FIXED_BY_PARENT.format(", ".join(changed)))
        return remaining

    @model_validator(mode="after")
    def _check_size_is_the_parents(self) -> Self:
        if self.parent.name and self.data.size != self.parent.size:
            raise ValueError(FIXED_BY_PARENT.format("data.size"))
        return self

    def steps(self, dataset: Dataset) -> list[Step]:
        known, new = self.parent.known, self.parent.new
        if not (known and new and max(known + new) < len(dataset.classes)):
            raise UserError(
                "Teaching starts from a promoted model and new frames: "
                "surg run surgcss --from models:/NAME@champion --data NEW"
            )
        return [Step(old=(), new=known), Step(old=known, new=new)]

    def plan(self, dataset: Dataset, precision: Precision) -> Plan:
        if self.cv_fold:
            raise UserError(
                "--from cannot be cross-validated, since folds would train on the frames that "
                "measure forgetting. Add --folds 0."
            )
        steps = self.steps(dataset)
        self._check_method_can_teach(steps)
        if self.parent.code:
            load_parent_classes(self.parent.code)
        parent_step, new_step = steps
        base_count = len(parent_step.new)
        step_nodes = [
            Node("base", self._parent_stage(parent_step), {"data": "data"}),
            *incremental_nodes([new_step], base_count, self.incremental, self.seed, precision),
        ]
        nodes = step_nodes
        if self.rebalances:
            planner = RebalancePlanner(
                steps=steps,
                memory_stage=self._memory_stage,
                blend=self.blend,
                rebalance=self.rebalance,
                fuse=self.fuse,
                seed=self.seed,
                precision=precision,
            )
            backgrounds = InheritBackgrounds(backgrounds=self.parent.backgrounds)
            nodes = planner.plan(step_nodes, [Node("inpaint", backgrounds)])
        evaluation = evaluation_plan(
            steps[-1].channels,
            len(steps[0].new),
            self.postprocess,
            model=step_nodes[-1],
            head=nodes[-1],
        )
        plan = [decode_node(dataset, self.data), *nodes, *evaluation]
        if not self.parent.frozen:
            return plan
        features = InheritFeatures(backbone=self.parent.backbone, precision=precision)
        return insert_features(plan, features, dataset, self.data)

    def _parent_stage(self, parent_step: Step) -> InheritModel:
        parent = self.parent
        stage = InheritModel(
            backbone=parent.backbone,
            head=parent.head,
            channels=parent_step.channels,
            postprocess=parent.postprocess,
        )
        return InheritRidgeModel(**dict(stage), sums=parent.sums) if parent.sums else stage

    def _check_method_can_teach(self, steps: list[Step]) -> None:
        """Raise UserError if the method needs what the parent model does not have."""
        if self.parent.sums and not self.incremental.is_ridge:
            raise UserError(
                "incremental.method: the parent model was fitted by ridge, so it has no memory "
                f"for {self.incremental.method}. Set incremental.method=ridge."
            )
        method, _version = find_method(self.incremental.method)
        config = method.Config(**self.incremental.method_options())
        if isinstance(config, Ridge.Config) and config.features != Ridge.Config().features:
            raise UserError(FIXED_BY_PARENT.format("incremental.options.features"))
        # No base step is trained, so any schedule will do.
        training = method.course(config, steps, as_base_settings(self.incremental, StepSchedule))
        lacks_sums = self.incremental.is_ridge and not self.parent.sums
        if training.steps != steps or method.carry is not Method.carry or lacks_sums:
            raise UserError(
                f"incremental.method: {self.incremental.method} needs frames or state from the "
                "parent's training, which this model does not have. "
                "Choose another, such as mib."
            )

    def _memory_stage(self, steps: list[Step], seed: int) -> ExtendMemory:
        return ExtendMemory(
            cutouts=self.parent.cutouts, new=steps[-1].new, settings=self.memory, seed=seed
        )

    def with_memory(self) -> Self:
        rebalance = self.rebalance.model_copy(update={"enabled": True})
        return self.model_copy(update={"rebalance": rebalance})

    def metric_names(self, dataset: Dataset) -> list[str]:
        return [*self.iou_metric_names(dataset), RETENTION]

    def metrics(self, entries: Mapping[str, CacheEntry]) -> dict[str, float]:
        """Return the usual metrics, the parent's IoUs, and the retention.

        Retention is the lowest ratio of an old class's IoU to the parent's, in percent.
        """
        metrics = super().metrics(entries)
        parent_metrics = entries["base"].metrics
        _background, *iou_names = (name for name in parent_metrics if name.startswith("val/iou/"))
        parent_ious = {name: parent_metrics[name] for name in iou_names}
        ratios = [100 * metrics[name] / iou for name, iou in parent_ious.items() if iou]
        if ratios:
            metrics[RETENTION] = min(ratios)
        return metrics | {name + PARENT_SUFFIX: iou for name, iou in parent_ious.items()}

    def remarks(self, dataset: Dataset) -> list[str]:
        return [f"It was taught from {self.parent.name}.", *dataset.notes]


RECIPE = Teach
