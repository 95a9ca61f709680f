"""Finds the stages that each searched key affects. It compares plans, so it suits any recipe."""

from contextlib import suppress

from surg.data.store.dataset import Dataset
from surg.digests import json_digest
from surg.engine.dotted_keys import Values
from surg.engine.stage import Plan
from surg.errors import UserError
from surg.search.definition import Definition
from surg.search.space import extreme_trials


def stage_signatures(plan: Plan) -> dict[str, str]:
    """Return, by node name, a digest that two plans share only if they share that stage.

    Unlike a cache key, it is known before the stage's parents have been computed.
    """
    digests: dict[str, str] = {}
    for node in plan:
        parents = {role: digests[name] for role, name in node.parents.items()}
        digests[node.name] = json_digest([type(node.stage).__name__, node.settings(), parents])
    return digests


def find_affected_stages(definition: Definition, dataset: Dataset) -> dict[str, list[str]]:
    """Return, for each searched key, the stages that must be recomputed when it changes."""
    params = definition.space.params
    # A key can have no effect at the baseline, as a margin has none while its weight is 0.
    lowest = {key: parameter.extremes()[0] for key, parameter in params.items()}
    highest = {key: parameter.extremes()[-1] for key, parameter in params.items()}
    affected: dict[str, set[str]] = {key: set() for key in params}
    for key in params:
        for start in (definition.space.baseline, lowest, highest):
            trials = extreme_trials(key, params, definition.values, start)
            affected[key] |= _stages_that_differ(definition, dataset, trials)
    # A key also affects the stages of the keys that it activates.
    for key in reversed(list(params)):
        for condition_key in params[key].when.keys() & params.keys():
            affected[condition_key] |= affected[key]
    return {key: sorted(stages) for key, stages in affected.items()}


def _stages_that_differ(definition: Definition, dataset: Dataset, trials: list[Values]) -> set[str]:
    plans = []  # as signatures
    for params in trials:
        with suppress(UserError):  # the recipe may refuse this combination of values
            plans.append(stage_signatures(definition.recipe(params).plan(dataset, "float32")))
    stages = {stage for plan in plans for stage in plan}
    return {stage for stage in stages if len({plan.get(stage) for plan in plans}) > 1}
