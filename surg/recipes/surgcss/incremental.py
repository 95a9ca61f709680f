"""The `base` and `incremental` stages."""

from typing import Any

from safetensors.torch import load_file

from surg.continual.methods import find_method
from surg.continual.protocol import Step
from surg.continual.schedule import StepSchedule
from surg.continual.scoring import full_model_predictor, score_split
from surg.continual.trainer import StepLearner, train_step
from surg.digests import derive_seed
from surg.engine.stage import Plan
from surg.engine.validation import validate
from surg.models.build import (
    BACKBONE_FILE,
    HEAD_FILE,
    Architecture,
    DeepLabSettings,
    new_model,
    save_model,
)
from surg.models.deeplab import DeepLab
from surg.models.weights import Weights, save_weights
from surg.pipeline.stage import Node, Stage, StageJob
from surg.recipes.decode import load_frames
from surg.recipes.surgcss.parents import fresh_model, record
from surg.settings import ExternalInput, as_base_settings
from surg.training.device import Precision

CARRIED_FILE = "carried.safetensors"


class IncrementalSettings(StepSchedule):
    method: str = "mib"
    """The incremental method."""
    options: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    """The method's own options."""

    def method_options(self) -> dict[str, Any]:
        config = find_method(self.method)[0].Config
        where = f"incremental.options of {self.method}: "
        return validate(config, self.options, where).model_dump(mode="json")


class LearnStep(Stage):
    data_parallel = True
    checkpoints = (BACKBONE_FILE, HEAD_FILE)

    step: Step
    base_count: int  # how many classes the task calls Old
    method: str
    method_version: str
    options: dict[str, Any]
    schedule: StepSchedule
    seed: int
    precision: Precision

    def classes_used(self) -> list[type]:
        method, _version = find_method(self.method)
        return [*super().classes_used(), method]

    def learn_from(self, job: StageJob, previous: DeepLab, carried: Weights) -> None:
        frames, (method, _) = load_frames(job), find_method(self.method)
        learned = train_step(
            StepLearner(
                previous=previous,
                carried=carried,
                method=method,
                options=method.Config(**self.options),
                step=self.step,
                frames=frames,
                schedule=self.schedule,
                session=job.training_context(self.seed, self.precision),
            )
        )
        job.curves = learned.curves
        save_model(job.folder, learned.model)
        save_weights(job.folder / CARRIED_FILE, learned.carried)
        predict = full_model_predictor(learned.model, frames)
        record(job, score_split(predict, frames, "val", self.step.channels, self.base_count))


class Base(LearnStep):
    version = 1

    architecture: Architecture
    weights: ExternalInput | None

    def run(self, job: StageJob) -> None:
        model = new_model(self.architecture, self.weights, len(self.step.channels))
        self.learn_from(job, model, {})


class Incremental(LearnStep):
    version = 1

    def run(self, job: StageJob) -> None:
        carried = load_file(job.parents["model"].path(CARRIED_FILE))
        self.learn_from(job, fresh_model(job), carried)


def learning_plan(
    steps: list[Step],
    model: DeepLabSettings,
    base_schedule: StepSchedule,
    incremental: IncrementalSettings,
    seed: int,
    precision: Precision,
) -> Plan:
    name, options = incremental.method, incremental.method_options()
    method, version = find_method(name)
    course = method.course(method.Config(**options), steps, base_schedule)
    base_method, base_version = find_method(course.base_method)
    base_count = len(steps[0].new)
    base = Base(
        step=course.steps[0],
        base_count=base_count,
        method=course.base_method,
        method_version=base_version,
        options=base_method.Config(**course.base_options).model_dump(mode="json"),
        schedule=course.base_schedule,
        seed=derive_seed(seed, "base"),
        precision=precision,
        architecture=as_base_settings(model, Architecture),
        weights=model.weights_source(),
    )
    plan = [Node("base", base, {"data": "data"})]
    for number, step in enumerate(course.steps[1:], 1):
        stage = Incremental(
            step=step,
            method=name,
            method_version=version,
            options=options,
            schedule=as_base_settings(incremental, StepSchedule),
            seed=derive_seed(seed, "incremental", number),
            precision=precision,
            base_count=base_count,
        )
        parents = {"data": "data", "model": plan[-1].name}
        plan.append(Node(f"incremental-{number}", stage, parents))
    return plan
