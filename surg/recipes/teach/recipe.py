"""SurgCSS's last step, started from a promoted model. `--from` fills in the `parent` section."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Self

from pydantic import Field, model_validator

from surg.continual.method import Method
from surg.continual.methods import find_method
from surg.continual.protocol import Step
from surg.continual.schedule import StepSchedule
from surg.data.store.dataset import Dataset
from surg.digests import derive_seed
from surg.engine.entry import CacheEntry
from surg.engine.stage import Plan
from surg.errors import UserError
from surg.pipeline.stage import Node
from surg.recipes.decode import decode_node
from surg.recipes.surgcss.incremental import Incremental
from surg.recipes.surgcss.recipe import SurgCSS
from surg.recipes.teach.stages import ExtendMemory, InheritBackgrounds, InheritModel
from surg.settings import Settings, as_base_settings
from surg.training.device import Precision

# The parent's training settled these sections, or they need its frames.
SETTLED = ("model", "base", "inpaint", "replay")
RETENTION = "val/retention"
PARENT_SUFFIX = "_before_teaching"

Digest = Annotated[str, Field(pattern="^([0-9a-f]{64})?$")]


class Parent(Settings):
    name: str = ""
    """The model that is taught, for the card."""
    size: tuple[int, int] = (0, 0)
    """The height and width at which it works."""
    known: tuple[int, ...] = ()
    """The ids of its instruments, in the order of its channels."""
    new: tuple[int, ...] = ()
    """The ids of those that it is to learn."""
    backbone: Digest = ""
    """The digest of its backbone's weights."""
    head: Digest = ""
    """The digest of its head's weights."""
    cutouts: Digest = ""
    """The digest of its stored cut-outs."""
    backgrounds: Digest = ""
    """The digest of its stored backgrounds."""


class Teach(SurgCSS):
    pipeline = "teach"
    presets = {  # noqa: RUF012 (a ClassVar of the base)
        name: {key: value for key, value in values.items() if key.split(".")[0] not in SETTLED}
        for name, values in SurgCSS.presets.items()
    }

    parent: Parent = Parent()

    @model_validator(mode="after")
    def _leaves_the_past_alone(self) -> Self:
        fields = SurgCSS.model_fields
        changed = [f"{name}.*" for name in SETTLED if getattr(self, name) != fields[name].default]
        changed += [f"data.{name}" for name in ("task", "class_order") if getattr(self.data, name)]
        if self.parent.name and self.data.size != self.parent.size:
            changed.append("data.size")
        if changed:
            raise ValueError(f"with --from, the parent settles {', '.join(changed)}. Leave it out.")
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
        (first, step), parent, data = self.steps(dataset), self.parent, {"data": "data"}
        inherit = InheritModel(backbone=parent.backbone, head=parent.head, channels=first.channels)
        learning = [
            Node("base", inherit, data),
            Node("incremental-1", self._learning(step, precision), data | {"model": "base"}),
        ]
        inpainting = [Node("inpaint", InheritBackgrounds(backgrounds=parent.backgrounds))]
        memory = ExtendMemory(
            cutouts=parent.cutouts,
            new=step.new,
            settings=self.memory,
            seed=derive_seed(self.seed, "memory"),
        )
        stages = self.finish_plan([first, step], learning, lambda: inpainting, precision)
        return [
            decode_node(dataset, self.data),
            *(replace(node, stage=memory) if node.name == "memory" else node for node in stages),
        ]

    def _learning(self, step: Step, precision: Precision) -> Incremental:
        name, options = self.incremental.method, self.incremental.method_options()
        method, version = find_method(name)
        steps = [Step(old=(), new=step.old), step]
        course = method.course(method.Config(**options), steps, self.base)
        if course.steps != steps or method.carry is not Method.carry:
            raise UserError(
                f"incremental.method: {name} needs frames or state from the parent's training, "
                "which a promoted model does not keep. Choose another, such as mib."
            )
        return Incremental(
            step=step,
            method=name,
            method_version=version,
            options=options,
            schedule=as_base_settings(self.incremental, StepSchedule),
            seed=derive_seed(self.seed, "incremental", 1),
            precision=precision,
            base_count=len(step.old),
        )

    def metric_names(self, dataset: Dataset) -> list[str]:
        return [*super().metric_names(dataset), RETENTION]

    def metrics(self, entries: Mapping[str, CacheEntry]) -> dict[str, float]:
        """Retention is the share of its IoU that the worst-hit old class keeps."""
        metrics = super().metrics(entries)
        before = {
            name: value
            for name, value in entries["base"].metrics.items()
            if name.startswith("val/iou/")
        }
        instruments = list(before.items())[1:]  # background comes first
        if kept := [100 * metrics[name] / value for name, value in instruments if value]:
            metrics[RETENTION] = min(kept)
        return metrics | {name + PARENT_SUFFIX: value for name, value in instruments}

    def diagnosis(self, dataset: Dataset, plan: Plan) -> Plan:
        (node,) = super().diagnosis(dataset, plan)
        parents = node.parents | {"step-0": "base", "step-1": "incremental-1"}
        stage = node.stage.model_copy(update={"step_count": 2})
        return [replace(node, stage=stage, parents=parents)]

    def remarks(self, dataset: Dataset) -> list[str]:
        return [f"It was taught from {self.parent.name}.", *dataset.notes]


RECIPE = Teach
