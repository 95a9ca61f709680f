"""The sections of the RoSIS recipe, and what each model family makes of the values left null."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, Field

from surg.metrics.frame_iou import Rules
from surg.pipeline.recipe import Recipe
from surg.recipes.decode import DataSettings
from surg.rosis.architecture import Family, PromptModelSettings
from surg.rosis.pairs import Sampling
from surg.rosis.prompts import Kind, LocationTemplate, NameTemplate
from surg.rosis.trainer import PromptSchedule
from surg.settings import Settings

# In one order, so that equal sets share their stages.
Kinds = Annotated[
    tuple[Kind, ...],
    Field(min_length=1),
    AfterValidator(lambda kinds: tuple(kind for kind in get_args(Kind) if kind in kinds)),
]
# Absolute, since workers run in other folders.
File = Annotated[str, AfterValidator(lambda name: str(Path(name).expanduser().absolute()))]


@dataclass(frozen=True)
class FamilyDefaults:
    kinds: tuple[Kind, ...] = ("name", "description")
    negative_ratio: float = 1.0
    foreground_weight: float = 1.0
    prompts_background: bool = False


FAMILY_DEFAULTS: dict[Family, FamilyDefaults] = {
    "rosis": FamilyDefaults(kinds=("name", "description", "location")),
    "lavt": FamilyDefaults(negative_ratio=0.0, foreground_weight=1.1),
    "refsegformer": FamilyDefaults(),
    "tpsis": FamilyDefaults(
        ("label", "name", "description"), negative_ratio=0.0, prompts_background=True
    ),
}


class PromptSettings(Settings):
    file: File | None = None
    """A YAML file of templates, names and descriptions; `surg prompts` prints one."""
    name: NameTemplate | None = None
    """The template of name prompts, over the file's: `The {name}`."""
    location: LocationTemplate | None = None
    """The template of location prompts, likewise: `The {name} on the {side} {level}`."""


class TrainSettings(PromptSchedule, Sampling):
    kinds: Kinds | None = None
    """The kinds of prompt to train on: name, description, location, or the bare label."""
    negative_ratio: float | None = Field(None, ge=0, le=10)
    """Prompts for absent classes, per prompt for a present one."""
    foreground_weight: float | None = Field(None, gt=0, lt=2)
    """The mask loss's weight on foreground; background gets the rest of 2."""


class CombineSettings(Settings):
    kinds: Kinds | None = None
    """The kinds of prompt in the first pass. By default, those trained on, without location."""
    refine: bool | None = None
    """Run the second pass. By default, if the model was trained on location prompts."""
    threshold: float = Field(0.5, ge=0, le=1)
    """The first pass's mean existence probability from which a class is found."""
    location_threshold: float = Field(0.5, ge=0, le=1)
    """The existence probability from which the second pass's mask counts."""
    mask_threshold: float | None = Field(None, ge=0, lt=1)
    """The probability that a pixel must exceed: 0.5, or 0 where the background is prompted."""


class EvaluateSettings(Settings):
    split: Literal["val", "test"] = "val"
    """The split to score. Sweeps take `val` alone."""
    rules: Rules = "isinet"
    """How frames without instruments count."""
    cross_data: str | None = None
    """Another dataset to score too, as `cross/…`. Classes are matched by name."""
    cross_fold: int | None = Field(None, ge=0)
    """One of that dataset's stored folds, instead of its stored split."""


class Sections(Recipe):
    """All that the planner reads of a recipe. The defaults are the `small` preset."""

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
    """Wording for inference alone, over that of `prompts`. Changing it trains nothing."""
    combine: CombineSettings = CombineSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
