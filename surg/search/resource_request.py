"""Works out, before Ray starts, which workers a sweep needs."""

from surg.data.store.sharing import share_dataset
from surg.engine.dotted_keys import Values
from surg.engine.stage import Node, Plan
from surg.engine.storage import shared_storage
from surg.errors import UserError
from surg.execution.resources import ResourceRequest
from surg.search.definition import Definition
from surg.search.space import extreme_trials


def prepare_resource_request(
    definition: Definition, gpu_share: float | None, concurrency: int | None
) -> ResourceRequest:
    """Return the sweep's resource request, and put its dataset where every node can read it."""
    dataset = definition.dataset()
    if storage := shared_storage():
        storage.check()
        share_dataset(dataset.folder)

    heavy_plans: list[Plan] = []
    for params in _representative_trials(definition):
        plan = definition.recipe(params).full_plan(dataset, "float32", diagnose=False)
        heavy_plans.append([node for node in plan if not node.stage.light])
    heavy_nodes = [node for plan in heavy_plans for node in plan]
    for node in heavy_nodes:
        _check_batch_size(node)
    return ResourceRequest(
        group_size=max(node.workers for node in heavy_nodes),
        light=all(plan == heavy_plans[0] for plan in heavy_plans),
        gpu_share=gpu_share,
        concurrency=concurrency,
    )


def _representative_trials(definition: Definition) -> list[Values]:
    """Return the params of the listed trials, and of a trial at each extreme of each key."""
    space = definition.space
    # A sampled trial does not inherit the baseline's values for keys that are not searched.
    start = {key: value for key, value in space.baseline.items() if key in space.params}
    trials = list(space.listed_configurations)
    for key in space.params:
        trials += extreme_trials(key, space.params, definition.values, start)
    return trials


def _check_batch_size(node: Node) -> None:
    """Raise UserError if a stage's batch cannot be split evenly among its workers."""
    schedule = getattr(node.stage, "schedule", None)
    batch_size = getattr(schedule, "batch_size", node.workers)
    if batch_size % node.workers:
        raise UserError(
            f"The batch of {node.name} ({batch_size}) cannot be shared evenly by {node.workers} "
            "workers. Change its batch_size, or --workers."
        )
