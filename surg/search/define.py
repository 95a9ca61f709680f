"""From a command's arguments to a sweep's definition, with every check done before Ray starts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from surg.data.phantom import default_preset, find_dataset
from surg.data.store.dataset import Dataset
from surg.engine.dotted_keys import Values, flatten
from surg.engine.stage import Plan
from surg.engine.validation import validate
from surg.engine.yaml_files import read_yaml
from surg.errors import UserError, suggest
from surg.execution.task import LATENCY
from surg.pipeline.edits import edits_within_reach
from surg.pipeline.inputs import external_input_digests
from surg.pipeline.loading import build_recipe, is_file_name, recipe_values, resolve_recipe
from surg.search.definition import Definition
from surg.search.space import BUILT_IN_SPACES, Parameter, Space, canonical, is_finite
from surg.search.strategy.reach import find_reach


def space_file(source: str, folder: Path = BUILT_IN_SPACES, kind: str = "space") -> Path:
    if is_file_name(source):
        return Path(source)
    built_in = {path.stem: path for path in folder.glob("*.yaml")}
    if source not in built_in:
        raise UserError(
            f"'{source}' is neither a built-in {kind} nor a YAML file. {suggest(source, built_in)}"
        )
    return built_in[source]


def read_space(path: Path) -> Space:
    space = validate(Space, read_yaml(path), f"{path}: ")
    if not (space.params or space.configurations):
        raise UserError(f"{path} has nothing to search. List recipe keys under 'params'.")
    recipe = str(path.parent / space.recipe) if is_file_name(space.recipe) else space.recipe
    return space.model_copy(update={"recipe": recipe})


def define_sweep(
    space: Space, data: str, preset: str | None, overrides: Mapping[str, Any]
) -> Definition:
    """An override of a searched key pins that key, and takes it out of the search."""
    pipeline, written = resolve_recipe(
        space.recipe,
        preset=preset,
        default_preset=default_preset(data),
        overrides=flatten(space.set) | dict(overrides),
    )
    recipe = build_recipe(pipeline, written)
    dataset = find_dataset(data)
    values = recipe_values(recipe)
    checker = _Checker(pipeline, values, dataset)
    params: dict[str, Parameter] = {}
    for key, parameter in space.params.items():
        if key not in overrides:
            params[key] = checker.parameter(
                key, parameter, later=space.params.keys() - params.keys() - overrides.keys()
            )

    for key, parameter in params.items():
        _check_conditions(key, parameter, params)

    def unpinned(configuration: Values) -> Values:
        return {k: value for k, value in flatten(configuration).items() if k not in overrides}

    defaults = {key: values[key] for key in params if key in values}
    baseline = checker.configuration(defaults | unpinned(space.baseline), "baseline")
    baseline = {
        key: value
        for key, value in baseline.items()
        if key not in params or params[key].applies(values | baseline)
    }
    listed = [checker.configuration(unpinned(c), "configurations") for c in space.configurations]
    checked = space.model_copy(
        update={"recipe": pipeline, "set": {}, "params": params}
        | {"baseline": baseline, "configurations": listed}
    )
    if checked.sampler == "grid" and not is_finite(params):
        raise UserError("A grid needs choices, or a step, for every parameter.")
    first = build_recipe(pipeline, values | baseline)
    _check_objectives(space, [*first.metric_names(dataset), LATENCY])
    return Definition(
        dataset_name=data,
        dataset_id=dataset.id,
        dataset_digest=dataset.digest,
        pipeline=pipeline,
        values=values,
        inputs=checker.inputs,
        edits=edits_within_reach(type(recipe), checker.plans),
        space=checked,
        reach=find_reach(
            params,
            values,
            baseline,
            lambda chosen: build_recipe(pipeline, values | chosen).plan(dataset, "float32"),
        ),
    )


def _check_conditions(key: str, parameter: Parameter, searched: Mapping[str, Parameter]) -> None:
    """A key that could never be drawn would leave the search without a word."""
    for other, allowed in parameter.when.items():
        switch = searched.get(other)
        if switch and not is_finite({other: switch}):
            raise UserError(f"params.{key} depends on {other}, so give that choices or a step.")
        if not allowed or (switch and not any(map(switch.contains, allowed))):
            raise UserError(
                f"params.{key}: its condition never holds, since {other} takes none of {allowed}."
            )


def _check_objectives(space: Space, names: list[str]) -> None:
    for objective in space.objectives:
        metric = objective.metric
        if "test" in metric.split("/")[:2]:
            instead = metric.replace("test/", "val/", 1)
            raise UserError(f"A sweep never sees the test split. Optimise {instead} instead.")
        if metric not in names:
            where = "objective.metric" if objective is space.objective else "against"
            raise UserError(f"{where}: there is no '{metric}'. {suggest(metric, names)}")


class _Checker:
    """Tries values on the recipe itself, so that its types and limits are the space's too."""

    def __init__(self, pipeline: str, values: Values, dataset: Dataset) -> None:
        self._pipeline, self._values, self._dataset = pipeline, values, dataset
        self.inputs: dict[str, str] = {}  # of every configuration tried
        self.plans: list[Plan] = []

    def configuration(self, chosen: Values, where: str) -> Values:
        """The values as the recipe spells them."""
        try:
            recipe = build_recipe(self._pipeline, self._values | chosen)
            recipe.check()
            plan = recipe.plan(self._dataset, "float32")
        except UserError as error:
            if chosen:
                self.configuration({}, "")  # the recipe alone may be at fault
            raise UserError(f"{where}: {error}" if chosen else str(error)) from None
        self.plans.append(plan)
        resolved = recipe_values(recipe)
        self.inputs |= external_input_digests(plan, resolved)
        return {key: resolved.get(key, value) for key, value in chosen.items()}

    def parameter(self, key: str, parameter: Parameter, later: set[str]) -> Parameter:
        where = f"params.{key}"
        if early := later & parameter.when.keys():
            raise UserError(f"{where} depends on {min(early)}, so list that one before it.")
        when = {
            other: [self.configuration({other: value}, where)[other] for value in allowed]
            for other, allowed in parameter.when.items()
        }
        context = {other: allowed[0] for other, allowed in when.items() if allowed}
        written = parameter.extremes()
        tried = [self.configuration(context | {key: value}, where)[key] for value in written]
        if parameter.choices is not None:
            distinct = list({canonical(value): value for value in tried}.values())
            return parameter.model_copy(update={"choices": distinct, "when": when})
        if any(isinstance(value, bool) for value in tried):
            raise UserError(f"{where} is a switch. Give it choices: [true, false].")
        integer = parameter.integer or all(isinstance(value, int) for value in tried)
        if integer and (parameter.step or 1) % 1:
            raise UserError(f"{where} takes whole numbers, so its step must be one too.")
        return parameter.model_copy(update={"integer": integer, "when": when})
