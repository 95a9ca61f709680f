"""The `incremental` stage, and the plan that trains each step of the task."""

from typing import Any

from safetensors.torch import load_file

from surg.continual.methods import find_method, resolve_base_step
from surg.continual.methods.ridge import Ridge
from surg.continual.protocol import Step
from surg.continual.schedule import StepSchedule
from surg.digests import derive_seed
from surg.engine.stage import Plan
from surg.engine.validation import validate
from surg.models.settings import Architecture, ModelSettings
from surg.pipeline.stage import Node, StageJob
from surg.recipes.parents import load_parent_model
from surg.recipes.surgcss.ridge import ridge_base_node, ridge_step_nodes
from surg.recipes.train import CARRIED_FILE, Base, TrainStep
from surg.settings import as_base_settings
from surg.training.device import Precision


class IncrementalSettings(StepSchedule):
    method: str = "mib"
    """The incremental method."""
    options: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    """The method's own options."""

    @property
    def is_ridge(self) -> bool:
        """Return whether steps are solved in closed form, with no schedule and no memory."""
        return self.method == "ridge"

    def method_options(self) -> dict[str, Any]:
        """Validate `options`, and return them with the method's defaults filled in."""
        method, _version = find_method(self.method)
        where = f"incremental.options of {self.method}: "
        return validate(method.Config, self.options, where).model_dump(mode="json")


class Incremental(TrainStep):
    """Trains the parent `model` on one step's new classes."""

    version = 1

    def run(self, job: StageJob) -> None:
        carried = load_file(job.parents["model"].path(CARRIED_FILE))
        self.train(job, load_parent_model(job), carried)


def is_step_node(name: str) -> bool:
    """Return whether the node of this name gives the model of one of the task's steps."""
    return name.startswith(("base", "incremental"))


def learning_plan(
    steps: list[Step],
    model: ModelSettings,
    base_schedule: StepSchedule,
    incremental: IncrementalSettings,
    seed: int,
    precision: Precision,
) -> Plan:
    """Return the nodes `base`, `incremental-1` and so on, one for each step that is trained.

    The method may change the steps. For example, `offline` trains all classes in one.
    """
    method, _version = find_method(incremental.method)
    method.check_architecture(model)
    options = incremental.method_options()
    base_count = len(steps[0].new)
    if incremental.is_ridge:
        ridge_options = Ridge.Config(**options)
        later_steps = ridge_step_nodes(steps[1:], base_count, ridge_options)
        return [ridge_base_node(steps[0], ridge_options, seed), *later_steps]

    training = method.course(method.Config(**options), steps, base_schedule)
    base_method, base_options = resolve_base_step(incremental.method, options, training)
    _base_class, base_version = find_method(base_method)
    base = Base(
        step=training.steps[0],
        base_count=base_count,
        method=base_method,
        method_version=base_version,
        options=base_options,
        schedule=training.base_schedule,
        seed=derive_seed(seed, "base"),
        precision=precision,
        architecture=as_base_settings(model, Architecture),
        weights=None if model.frozen else model.weights_source(),
    )
    return [
        Node("base", base, {"data": "data"}),
        *incremental_nodes(training.steps[1:], base_count, incremental, seed, precision),
    ]


def incremental_nodes(
    steps: list[Step],
    base_count: int,
    settings: IncrementalSettings,
    seed: int,
    precision: Precision,
) -> Plan:
    """Return a chain of nodes, one for each of these steps, that starts from the node `base`."""
    _method, version = find_method(settings.method)
    options = settings.method_options()
    if settings.is_ridge:
        return ridge_step_nodes(steps, base_count, Ridge.Config(**options))
    nodes: Plan = []
    for number, step in enumerate(steps, start=1):
        stage = Incremental(
            step=step,
            base_count=base_count,
            method=settings.method,
            method_version=version,
            options=options,
            schedule=as_base_settings(settings, StepSchedule),
            seed=derive_seed(seed, "incremental", number),
            precision=precision,
        )
        previous = nodes[-1].name if nodes else "base"
        nodes.append(Node(f"incremental-{number}", stage, {"data": "data", "model": previous}))
    return nodes
