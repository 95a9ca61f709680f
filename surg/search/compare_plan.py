"""Plans `surg compare`: each variant on each seed, as one sweep of listed configurations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from pydantic import Field, model_validator

from surg.digests import json_digest
from surg.engine.dotted_keys import Values
from surg.errors import UserError, suggest
from surg.home import check_name
from surg.progress import console
from surg.search.definition import Definition
from surg.search.driver import Budget
from surg.search.record import Record, continued_definition
from surg.search.rescoring import Split, check_has_test_frames
from surg.search.space import Space, canonical_json
from surg.search.space_loading import define_sweep
from surg.search.space_sources import recipe_space
from surg.search.variants import Variant, list_variants
from surg.settings import Settings

DEFAULT_SEEDS = 3


class CompareOptions(Settings):
    """The options of `surg compare`. No argument parser checks them in a Python call."""

    data: str
    vary: dict[str, Any] | None = None
    variants: Any = None
    seeds: int | None = Field(None, ge=1, le=100)
    folds: int | None = Field(None, ge=2, le=20)
    metric: str | list[str] | None = None
    split: Split = "val"
    per_class: bool = True
    name: str | None = None
    preset: str | None = None
    gpu_share: float | None = Field(None, ge=0, le=1)
    concurrency: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _check_folds_fit_split(self) -> Self:
        if self.folds and self.split == "test":
            raise ValueError("--folds scores each fold's own videos. For test, compare on seeds.")
        return self


@dataclass(frozen=True)
class ComparisonPlan:
    """The sweep that fills a comparison's table."""

    name: str
    definition: Definition
    options: CompareOptions
    variants: list[Variant]
    seeds: list[int]
    runs: list[list[Values]]  # the params of each trial, as variants × seeds
    metrics: list[str]  # those asked for, without their split; the first is tested

    def budget(self) -> Budget:
        return Budget(
            trials=None,
            gpu_share=self.options.gpu_share,
            concurrency=self.options.concurrency,
        )


def plan_comparison(recipe: str, overrides: Values, options: CompareOptions) -> ComparisonPlan:
    """Return a comparison's sweep. A mistake raises before any cluster starts."""
    variants = list_variants(options.variants, options.vary or {})
    if pinned := variants[0].varied.keys() & overrides.keys():
        raise UserError(f"{min(pinned)} is given by both --vary and --set. Remove one of them.")
    # As the space's `set`, the overrides give way to a variant's own values.
    space = recipe_space(recipe).model_copy(update={"set": overrides, "folds": options.folds})

    first_look = _define(space, [variant.params for variant in variants], options)
    first_seed = first_look.values["seed"]
    seed_count = options.seeds or (1 if options.folds else DEFAULT_SEEDS)
    seeds = list(range(first_seed, first_seed + seed_count))
    checked = first_look.space.configurations  # in the recipe's own types
    runs = [[params | {"seed": seed} for seed in seeds] for params in checked]
    metrics = _check_metrics(first_look, options.metric)
    if options.split == "test":
        check_has_test_frames(first_look, checked)

    name = check_name(options.name or _default_name(first_look), "sweep")
    stored = continued_definition(name)
    if stored and stored.space.params:
        raise UserError(f"'{name}' is a search, not a comparison. Choose another --name.")
    # Earlier trials stay listed, so that the baseline and the files that they read stay the same.
    earlier = [trial.params for trial in Record(name).trials()] if stored else []
    # Runs on one seed are adjacent, since they share their early stages.
    wanted = [params for on_one_seed in zip(*runs, strict=True) for params in on_one_seed]
    configurations = {canonical_json(params): params for params in earlier + wanted}
    with console.capture():  # any notice about the preset has been printed above
        definition = _define(space, list(configurations.values()), options, stored)
    return ComparisonPlan(name, definition, options, variants, seeds, runs, metrics)


def _define(
    space: Space,
    configurations: list[Values],
    options: CompareOptions,
    stored: Definition | None = None,
) -> Definition:
    """Return the definition of a sweep of these configurations. The first is its baseline."""
    listed = {"baseline": configurations[0], "configurations": configurations}
    try:
        return define_sweep(
            space.model_copy(update=listed), options.data, options.preset, {}, stored
        )
    except UserError as error:  # the user wrote no space, so its fields' names would only confuse
        message = str(error).removeprefix("baseline: ").removeprefix("configurations: ")
        raise UserError(message) from None


def _default_name(definition: Definition) -> str:
    """Return a name that is the same for comparisons that differ only in variants and seeds."""
    shared = [definition.dataset_digest, definition.values, definition.space.folds]
    return f"compare-{definition.pipeline}-{json_digest(shared)[:6]}"


def _check_metrics(definition: Definition, asked: str | Sequence[str] | None) -> list[str]:
    """Return the metrics' names without their split. By default, the recipe's main one."""
    dataset = definition.dataset()
    known = {
        name.removeprefix("val/")
        for params in definition.space.configurations
        for name in definition.recipe(params).metric_names(dataset)
        if name.startswith("val/")
    }
    names = [asked] if isinstance(asked, str) else asked or [definition.space.objective.metric]
    metrics = [name.removeprefix("val/") for name in names]
    for metric in metrics:
        if metric not in known:
            raise UserError(f"--metric: there is no '{metric}'. {suggest(metric, known)}")
    return metrics
