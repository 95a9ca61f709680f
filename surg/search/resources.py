"""What a sweep will ask of a cluster, worked out before Ray starts."""

from surg.data.store.catalog import dataset_by_id
from surg.data.store.sharing import share_dataset
from surg.engine.dotted_keys import Values
from surg.engine.stage import Plan
from surg.engine.storage import shared_storage
from surg.errors import UserError
from surg.execution.resources import ResourceRequest
from surg.pipeline.loading import build_recipe
from surg.pipeline.stage import Node
from surg.search.definition import Definition


def prepare_resource_request(
    definition: Definition, gpu_share: float | None, concurrency: int | None
) -> ResourceRequest:
    """Also puts the dataset where every node can read it."""
    dataset, space = dataset_by_id(definition.dataset_id), definition.space
    if storage := shared_storage():
        storage.check()
        share_dataset(dataset.folder)

    def heavy_nodes(params: Values) -> Plan:
        recipe = build_recipe(definition.pipeline, definition.trial_values(space.baseline | params))
        plan = recipe.full_plan(dataset, "float32", diagnose=False)
        return [node for node in plan if not node.stage.light]

    extremes = [
        {other: allowed[0] for other, allowed in parameter.when.items()} | {key: value}
        for key, parameter in space.params.items()
        for value in parameter.choices or [parameter.low, parameter.high]
    ]
    plans = [heavy_nodes(params) for params in [{}, *extremes, *space.configurations]]
    for node in (node for plan in plans for node in plan):
        _check_batch(node)
    return ResourceRequest(
        gang=max(node.workers for plan in plans for node in plan),
        light=all(plan == plans[0] for plan in plans),
        gpu_share=gpu_share,
        concurrency=concurrency,
    )


def _check_batch(node: Node) -> None:
    batch_size = getattr(getattr(node.stage, "schedule", None), "batch_size", node.workers)
    if batch_size % node.workers:
        raise UserError(
            f"The batch of {node.name} ({batch_size}) cannot be shared evenly by {node.workers} "
            "workers. Change its batch_size, or --workers."
        )
