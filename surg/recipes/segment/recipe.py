"""The `segment` recipe: its sections, their defaults, and its plan of stages."""

from collections.abc import Sequence
from typing import Any

from surg.continual.methods import find_method
from surg.continual.protocol import SingleStep
from surg.continual.schedule import StepSchedule
from surg.data.store.dataset import Dataset
from surg.digests import derive_seed
from surg.engine.dotted_keys import nest
from surg.engine.stage import Plan
from surg.metrics.frame_iou import term_names
from surg.models.settings import Architecture, ModelSettings
from surg.pipeline.stage import Node
from surg.recipes.decode import DataSettings, decode_node
from surg.recipes.evaluate import PostprocessSettings, evaluation_plan
from surg.recipes.features import with_features
from surg.recipes.model_recipe import ModelRecipe, check_model
from surg.recipes.segment.presets import FOUNDATION, PRESETS
from surg.recipes.surgcss.default_preset import fall_back_to_small
from surg.recipes.train import Base
from surg.settings import as_base_settings
from surg.training.device import Precision

METHOD = "ft"  # at a first step, it is plain supervised training
SUMMARY_METRICS = ("miou", "miou_instruments", "dice", "mc_iou")


class Supervised(Base):
    """Trains a new model on all classes and all training frames."""

    version = 1

    step: SingleStep


class Segment(ModelRecipe):
    """Trains one model on all classes."""

    pipeline = "segment"
    presets = PRESETS

    data: DataSettings = DataSettings(**nest(FOUNDATION)["data"])
    model: ModelSettings = ModelSettings(**nest(FOUNDATION)["model"])
    train: StepSchedule = StepSchedule(**nest(FOUNDATION)["train"])
    postprocess: PostprocessSettings = PostprocessSettings()

    @classmethod
    def default_preset(cls, stated: Sequence[tuple[str, Any]]) -> str:
        """Return `foundation`, unless that would freeze random weights."""
        if ("model.weights", "random") in stated and ("model.frozen", True) not in stated:
            return fall_back_to_small("model.weights")
        return "foundation"

    def plan(self, dataset: Dataset, precision: Precision) -> Plan:
        step = SingleStep(new=tuple(range(1, len(dataset.classes))))
        _method, method_version = find_method(METHOD)
        stage = Supervised(
            step=step,
            base_count=None,
            method=METHOD,
            method_version=method_version,
            options={},
            schedule=self.train,
            seed=derive_seed(self.seed, "train"),
            precision=precision,
            architecture=as_base_settings(self.model, Architecture),
            weights=None if self.model.frozen else self.model.weights_source(),
        )
        train = Node("train", stage, {"data": "data"})
        evaluation = evaluation_plan(step.channels, None, self.postprocess, model=train, head=train)
        plan = [decode_node(dataset, self.data), train, *evaluation]
        return with_features(plan, dataset, self.data, self.model, precision)

    def metric_names(self, dataset: Dataset) -> list[str]:
        kinds = ("iou", "dice", "share")
        per_class = [f"{kind}/{name}" for kind in kinds for name in dataset.classes]
        names = [*SUMMARY_METRICS, *per_class, *term_names(dataset.classes)]
        return [f"val/{name}" for name in names]

    def check(self) -> None:
        check_model(self.model, self.data.size, self.presets)


RECIPE = Segment
