"""The base class of recipes whose result is an encoder and a decoder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from surg.continual.scoring import score_split
from surg.data.store.dataset import Dataset
from surg.engine.entry import CacheEntry
from surg.engine.stage import Plan
from surg.engine.user_code.importer import is_class_id
from surg.inference.packaging import SavedModel, package_model
from surg.inference.postprocess_search import PostprocessChoices
from surg.metrics.counts import Tables
from surg.models.build import BACKBONE_FILE, HEAD_FILE, check_weights_fit, complete_encoder_spec
from surg.models.settings import ModelSettings
from surg.models.transformers_config import is_transformers_name
from surg.pipeline.recipe import Recipe
from surg.recipes.decode import DataSettings, open_frames
from surg.recipes.evaluate import POSTPROCESS, Evaluate, Postprocess, load_postprocessor
from surg.recipes.features import FEATURES
from surg.recipes.user_code_checks import check_user_code


class ModelRecipe(Recipe):
    """Packages the model that its plan evaluates. A subclass adds the sections and the plan."""

    data: DataSettings = DataSettings()

    def package(self, entries: Mapping[str, CacheEntry], dataset: Dataset, folder: Path) -> None:
        stage, parents = self.evaluation(dataset)
        postprocessor = load_postprocessor(entries[POSTPROCESS] if POSTPROCESS in parents else None)
        package_model(
            folder,
            self.saved_model(entries, dataset),
            classes=dataset.classes,
            channels=stage.channels,
            postprocessor=postprocessor,
        )

    def saved_model(self, entries: Mapping[str, CacheEntry], dataset: Dataset) -> SavedModel:
        """Return the files of the model that the plan evaluates."""
        _stage, parents = self.evaluation(dataset)
        return SavedModel(
            backbone=entries[parents.get(FEATURES, parents["model"])].path(BACKBONE_FILE),
            head=entries[parents["head"]].path(HEAD_FILE),
            size=self.data.size,
        )

    def postprocess_choices(self, dataset: Dataset) -> PostprocessChoices | None:
        """Return what the plan's `postprocess` stage may choose from, or None if it has none."""
        stages = (node.stage for node in self.plan(dataset, "float32"))
        return next((stage.choices for stage in stages if isinstance(stage, Postprocess)), None)

    def check_user_code(self, plan: Plan) -> None:
        if self.user_settings:
            check_user_code(plan, self.data.size)

    def score_packaged(
        self, segmenter: Any, entries: Mapping[str, CacheEntry], dataset: Dataset, split: str
    ) -> tuple[dict[str, float], Tables]:
        stage, _parents = self.evaluation(dataset)
        frames = open_frames(entries)
        scores = score_split(
            lambda rows: segmenter.coarse_logits(frames.images(rows)),
            frames,
            split,
            stage.channels,
            stage.base_count,
        )
        return scores.metrics, scores.counts

    def evaluation(self, dataset: Dataset) -> tuple[Evaluate, dict[str, str]]:
        """Return the plan's last stage, and its parents' names by role."""
        node = self.plan(dataset, "float32")[-1]
        assert isinstance(node.stage, Evaluate)
        return node.stage, node.parents


def check_model(
    model: ModelSettings, size: tuple[int, int], presets: Mapping[str, Mapping[str, Any]]
) -> None:
    """Raise UserError if the model cannot be built at this size, or its weights do not fit it."""
    model.check_decoder()
    if is_class_id(model.backbone):  # `check_user_code` tries it, and explains its errors
        return
    # timm takes seconds to load, and a preset's encoder is known to work.
    known = [preset.get("model.backbone", ModelSettings().backbone) for preset in presets.values()]
    if model.weights not in ("pretrained", "random") or is_transformers_name(model.backbone):
        check_weights_fit(model, model.weights_source(), size)
    elif model.backbone not in known:
        complete_encoder_spec(model, size)
