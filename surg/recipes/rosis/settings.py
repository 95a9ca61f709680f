"""The settings of the RoSIS recipe, and each model family's values for those left null."""

from dataclasses import dataclass
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, Field

from surg.metrics.frame_iou import ScoringRules
from surg.pipeline.recipe import Recipe
from surg.recipes.decode import DataSettings
from surg.rosis.architecture import Family, PromptModelSettings
from surg.rosis.prompts import PromptKind, PromptSettings
from surg.rosis.sampling import PromptSampling
from surg.rosis.trainer import PromptSchedule
from surg.settings import Settings

# Sorted, so that the order in which the user lists them does not change a stage's key.
PromptKinds = Annotated[
    tuple[PromptKind, ...],
    Field(min_length=1),
    AfterValidator(lambda kinds: tuple(kind for kind in get_args(PromptKind) if kind in kinds)),
]


@dataclass(frozen=True, kw_only=True)
class FamilyDefaults:
    kinds: tuple[PromptKind, ...] = ("name", "description")
    negative_ratio: float = 1.0
    foreground_weight: float = 1.0
    mask_threshold: float = 0.5
    prompts_background: bool = False  # whether the background is prompted like any other class


FAMILY_DEFAULTS: dict[Family, FamilyDefaults] = {
    "rosis": FamilyDefaults(kinds=("name", "description", "location")),
    "lavt": FamilyDefaults(negative_ratio=0.0, foreground_weight=1.1),
    "refsegformer": FamilyDefaults(),
    "tpsis": FamilyDefaults(
        kinds=("label", "name", "description"),
        negative_ratio=0.0,
        mask_threshold=0.0,  # classes compete with the background's prompt instead
        prompts_background=True,
    ),
}


class TrainSettings(PromptSchedule, PromptSampling):
    kinds: PromptKinds | None = None
    """The kinds of prompt to train on: name, description, location, or the bare label."""
    negative_ratio: float | None = Field(None, ge=0, le=10)
    """Prompts for absent classes, per prompt for a present one."""
    foreground_weight: float | None = Field(None, gt=0, lt=2)
    """The mask loss's weight on the foreground. The background's is 2 minus this."""


class CombineSettings(Settings):
    kinds: PromptKinds | None = None
    """The kinds of prompt in the first pass. By default, those trained on, without location."""
    refine: bool | None = None
    """Run the second pass. By default, if the model was trained on location prompts."""
    threshold: float = Field(0.5, ge=0, le=1)
    """A class is found if its mean existence probability in the first pass reaches this."""
    location_threshold: float = Field(0.5, ge=0, le=1)
    """The second pass's mask is used if its existence probability reaches this."""
    mask_threshold: float | None = Field(None, ge=0, lt=1)
    """A pixel's probability must exceed this. By default 0.5, or 0 for TP-SIS."""


class EvaluateSettings(Settings):
    split: Literal["val", "test"] = "val"
    """The split to score. Sweeps allow only `val`."""
    rules: ScoringRules = "isinet"
    """Whose rules to follow for frames without instruments."""
    cross_data: str | None = None
    """Another dataset to score too, as `cross/…`. Classes are matched by name."""
    cross_fold: int | None = Field(None, ge=0)
    """One of that dataset's stored folds, instead of its stored split."""


class RoSISSettings(Recipe):
    """The sections of the recipe. The defaults are the `small` preset."""

    data: DataSettings = DataSettings()
    model: PromptModelSettings = PromptModelSettings()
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
    """Overrides `prompts` at inference only, so changing it needs no training."""
    combine: CombineSettings = CombineSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
