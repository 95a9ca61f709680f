"""Reads a search space, and checks it against the recipe and the data before Ray starts."""

from collections.abc import Iterator, Mapping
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
from surg.progress import console
from surg.search.definition import Definition
from surg.search.space import (
    BUILT_IN_SPACES,
    Parameter,
    Parameters,
    Space,
    canonical_json,
    extreme_configurations,
)
from surg.search.strategy.affected_stages import find_affected_stages


def space_file(source: str, folder: Path = BUILT_IN_SPACES, kind: str = "space") -> Path:
    """Return the YAML file that `source` names: a path, or the name of a built-in file."""
    if is_file_name(source):
        return Path(source)
    built_in = {path.stem: path for path in folder.glob("*.yaml")}
    if source not in built_in:
        raise UserError(
            f"'{source}' is neither a built-in {kind} nor a YAML file. {suggest(source, built_in)}"
        )
    return built_in[source]


def read_space(path: Path, *, allow_empty: bool = False) -> Space:
    """Read a space's file. Unless `allow_empty`, it must have something to search."""
    space = validate(Space, read_yaml(path), f"{path}: ")
    if not (space.params or space.configurations or allow_empty):
        raise UserError(f"{path} has nothing to search. List recipe keys under 'params'.")
    recipe = str(path.parent / space.recipe) if is_file_name(space.recipe) else space.recipe
    return space.model_copy(update={"recipe": recipe})


def define_sweep(
    space: Space,
    data: str,
    preset: str | None,
    overrides: Mapping[str, Any],
    stored: Definition | None = None,
) -> Definition:
    """Return the definition of a sweep of this space on the named dataset.

    An override of a searched key pins that key, and takes it out of the search. `stored` is
    the definition of the sweep that this one continues, which then decides the default preset.

    Raises:
        UserError: The recipe, the data or an objective does not fit the space.
    """
    searched_space = _without_pinned_keys(space, overrides)
    stored_values = stored.all_values() if stored else {}
    pipeline, stated_values = resolve_recipe(
        space.recipe,
        preset=preset,
        default_preset=default_preset(data),
        overrides=flatten(space.set) | dict(overrides),
        also_stated=[*_searched_values(searched_space), *stored_values.items()],
    )
    recipe = build_recipe(pipeline, stated_values)
    dataset = find_dataset(data)
    definition = Definition(
        dataset_name=data,
        dataset_id=dataset.id,
        dataset_digest=dataset.digest,
        pipeline=pipeline,
        values=recipe_values(recipe),
        inputs={},
        user_files=recipe.user_files,
        space=searched_space,
    )
    checker = _SpaceChecker(definition, dataset)
    space = checker.check_space()
    definition = definition.model_copy(update={"space": space, "user_files": checker.user_files})
    _check_objectives(definition, dataset)
    _check_folds(definition, dataset)
    reach = find_affected_stages(definition, dataset)
    if space.pruning and not space.folds:
        _say_if_nothing_can_be_pruned(checker.plans, reach)
    return definition.model_copy(
        update={
            "inputs": checker.input_digests,
            "edits": edits_within_reach(type(recipe), checker.plans),
            "reach": reach,
        }
    )


def _without_pinned_keys(space: Space, pinned: Mapping[str, Any]) -> Space:
    def unpinned(by_key: Values) -> Values:
        return {key: value for key, value in by_key.items() if key not in pinned}

    return space.model_copy(
        update={
            "params": unpinned(space.params),
            "baseline": unpinned(flatten(space.baseline)),
            "configurations": [unpinned(flatten(listed)) for listed in space.configurations],
        }
    )


def _searched_values(space: Space) -> Iterator[tuple[str, Any]]:
    """Yield the keys and values that the space lists. A range stands as its lowest value."""
    for configuration in (space.baseline, *space.configurations):
        yield from configuration.items()
    for key, parameter in space.params.items():
        for value in parameter.choices or [parameter.low]:
            yield key, value


class _SpaceChecker:
    """Tries a space's values on the recipe, so that the recipe's types and limits apply to them.

    Each method returns what it checked, with the values in the recipe's own types.
    """

    def __init__(self, definition: Definition, dataset: Dataset) -> None:
        self._definition = definition
        self._dataset = dataset
        # These cover every configuration that was tried.
        self.input_digests: dict[str, str] = {}
        self.plans: list[Plan] = []
        self.user_files = dict(definition.user_files)

    def check_space(self) -> Space:
        space = self._definition.space
        params: dict[str, Parameter] = {}
        for key in space.params:
            params[key] = self._check_parameter(key, params)
        for key in params:
            _check_conditions(key, params)
        baseline = self._check_baseline(params)
        configurations = [
            self._check_configuration(listed, "configurations") for listed in space.configurations
        ]
        if space.sampler == "grid" and not all(each.is_finite() for each in params.values()):
            raise UserError("A grid needs choices, or a step, for every parameter.")
        return space.model_copy(
            update={
                "recipe": self._definition.pipeline,
                "set": {},
                "params": params,
                "baseline": baseline,
                "configurations": configurations,
            }
        )

    def _check_parameter(self, key: str, earlier: dict[str, Parameter]) -> Parameter:
        searched = self._definition.space.params
        parameter = searched[key]
        where = f"params.{key}"
        if too_late := parameter.when.keys() & (searched.keys() - earlier.keys()):
            raise UserError(f"{where} depends on {min(too_late)}, so list that one before it.")

        when = {
            other: [self._check_configuration({other: value}, where)[other] for value in allowed]
            for other, allowed in parameter.when.items()
        }
        parameter = parameter.model_copy(update={"when": when})
        extremes = [
            self._check_configuration(configuration, where)[key]
            for configuration in extreme_configurations(key, earlier | {key: parameter})
        ]
        if parameter.choices is not None:
            distinct = {canonical_json(value): value for value in extremes}
            return parameter.model_copy(update={"choices": list(distinct.values())})
        if any(isinstance(value, bool) for value in extremes):
            raise UserError(f"{where} is a switch. Give it choices: [true, false].")
        integer = parameter.integer or all(isinstance(value, int) for value in extremes)
        if integer and (parameter.step or 1) % 1:
            raise UserError(f"{where} takes whole numbers, so its step must be one too.")
        return parameter.model_copy(update={"integer": integer})

    def _check_baseline(self, params: Parameters) -> Values:
        """Fill the baseline with the recipe's values, check it, and drop its inactive keys."""
        values = self._definition.values
        defaults = {key: values[key] for key in params if key in values}
        baseline = self._check_configuration(defaults | self._definition.space.baseline, "baseline")
        return {
            key: value
            for key, value in baseline.items()
            if key not in params or params[key].is_active(values | baseline)
        }

    def _check_configuration(self, configuration: Values, where: str) -> Values:
        try:
            values = self._definition.trial_values(configuration)
            recipe = build_recipe(self._definition.pipeline, values, self.user_files)
            recipe.check()
            plan = recipe.plan(self._dataset, "float32")
            recipe.check_user_code(plan)
        except UserError as error:
            if not configuration:
                raise
            self._check_configuration({}, "")  # raises instead if the recipe alone is at fault
            raise UserError(f"{where}: {error}") from None
        resolved = recipe_values(recipe)
        self.plans.append(plan)
        self.user_files |= recipe.user_files
        self.input_digests |= external_input_digests(plan, resolved)
        return {key: resolved.get(key, value) for key, value in configuration.items()}


def _check_conditions(key: str, params: Parameters) -> None:
    """Raise UserError if a key's conditions can never hold. It would silently go unsearched."""
    for other, allowed in params[key].when.items():
        searched = params.get(other)
        if searched and not searched.is_finite():
            raise UserError(f"params.{key} depends on {other}, so give that choices or a step.")
        if not allowed or (searched and not any(map(searched.contains, allowed))):
            raise UserError(
                f"params.{key}: its condition never holds, since {other} takes none of {allowed}."
            )


def _check_objectives(definition: Definition, dataset: Dataset) -> None:
    """Raise UserError if an objective is a test metric, or one that the recipe does not report."""
    space = definition.space
    known = [*definition.recipe(space.baseline).metric_names(dataset), LATENCY]
    for objective in space.objectives:
        metric = objective.metric
        if "test" in metric.split("/")[:2]:
            instead = metric.replace("test/", "val/", 1)
            raise UserError(f"A sweep never sees the test split. Optimise {instead} instead.")
        if metric not in known:
            where = "objective.metric" if objective is space.objective else "against"
            raise UserError(f"{where}: there is no '{metric}'. {suggest(metric, known)}")


def _check_folds(definition: Definition, dataset: Dataset) -> None:
    """Raise UserError if the sweep cannot be cross-validated, as with too few videos."""
    if definition.space.folds:
        definition.plan(definition.fold_params(definition.space.baseline)[0], dataset, None)


def _say_if_nothing_can_be_pruned(plans: list[Plan], reach: dict[str, list[str]]) -> None:
    searched = {stage for stages in reach.values() for stage in stages}
    if not any(node.stage.prunable and node.name in searched for plan in plans for node in plan):
        console.print("`pruning` has no effect here: no searched key changes a training.")
