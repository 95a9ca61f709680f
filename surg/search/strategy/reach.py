"""Which stages depend on which searched key. It is read from plans, so it holds for any recipe."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from surg.digests import json_digest
from surg.engine.dotted_keys import Values
from surg.engine.stage import Plan
from surg.errors import UserError
from surg.search.space import Parameter


def signatures(plan: Plan) -> dict[str, str]:
    """By stage: a digest that two plans share exactly if they share that stage.

    Unlike a stage's key, it needs no parent to have been computed.
    """
    found: dict[str, str] = {}
    for node in plan:
        parents = {role: found[name] for role, name in node.parents.items()}
        found[node.name] = json_digest([type(node.stage).__name__, node.settings(), parents])
    return found


def find_reach(
    params: Mapping[str, Parameter],
    fixed: Values,
    baseline: Values,
    plan_of: Callable[[Values], Plan],
) -> dict[str, list[str]]:
    """By key: the stages that are computed anew when it changes."""
    # A key can be idle in one setting and matter in another, as a margin is while its weight is 0.
    corners = [{key: each.extremes()[end] for key, each in params.items()} for end in (0, -1)]
    reach: dict[str, set[str]] = {key: set() for key in params}
    for key, parameter in params.items():
        for setting in (baseline, *corners):
            plans = []
            for value in parameter.extremes():
                chosen = setting | _conditions(key, params) | {key: value}
                with suppress(UserError):  # values that do not go together
                    plans.append(signatures(plan_of(_applicable(chosen, params, fixed))))
            names = {name for plan in plans for name in plan}
            reach[key] |= {name for name in names if len({plan.get(name) for plan in plans}) > 1}
    for key, parameter in reversed(list(params.items())):
        for switch in parameter.when.keys() & params.keys():
            reach[switch] |= reach[key]
    return {key: sorted(names) for key, names in reach.items()}


def _conditions(key: str, params: Mapping[str, Parameter]) -> Values:
    """Values of other searched keys under which this one applies."""
    needed: Values = {}
    for switch, allowed in params[key].when.items():
        if switch in params and allowed:
            needed |= _conditions(switch, params) | {switch: allowed[0]}
    return needed


def _applicable(chosen: Values, params: Mapping[str, Parameter], fixed: Values) -> Values:
    kept = {key: value for key, value in chosen.items() if key not in params}
    for key, parameter in params.items():
        if key in chosen and parameter.applies(fixed | kept):
            kept[key] = chosen[key]
    return kept
