"""A toy pipeline of three instant stages, and helpers that run a sweep without Ray."""

from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import yaml
from safetensors.numpy import save_file

from surg.execution.task import Outcome
from surg.execution.worker import run_task
from surg.home import state_folder
from surg.metrics.counts import COUNTS_FILE
from surg.pipeline.recipe import Recipe
from surg.pipeline.runner import Runner
from surg.pipeline.stage import Node, Stage
from surg.progress import ignore_progress
from surg.recipes.decode import DataSettings
from surg.search.driver import Budget, Driver
from surg.search.record import open_as_driver
from surg.search.space_loading import define_sweep, read_space
from surg.settings import Settings

STAGE_SECONDS = {"shared": 500.0, "slow": 100.0, "evaluate": 0.1}


class Knobs(Settings):
    """One section for two stages, so that a key's name does not say which stage reads it."""

    a: float = 0.5
    kind: str = "plain"
    depth: int = 1
    b: float = 0.5
    gate: float = 0.0
    gated: float = 0.5  # has no effect while the gate is 0
    size: tuple[int, int] = (1, 1)


class Write(Stage):
    version = 1

    values: dict[str, Any]

    def run(self, job):
        (job.folder / "values").write_text(repr(self.values))


class Score(Write):
    light = True

    scores: dict[str, float]

    def run(self, job):
        job.metrics |= self.scores
        confusion = np.eye(7, dtype=np.int64)[None]
        save_file({"videos": np.arange(1), "confusion": confusion}, job.folder / COUNTS_FILE)


def scores(values):
    """Return metrics that peak at a = 0.3, b = 0.7 and depth 2. Depth 3 is lucky on seed 0 only."""
    a, b, depth = (values[f"knobs.{name}"] for name in ("a", "b", "depth"))
    luck = 10 * (depth == 3 and values["seed"] == 0)
    score = 90 - 50 * abs(a - 0.3) - 20 * abs(b - 0.7) - abs(depth - 2)
    score = score + luck + values["seed"] / 10
    return {"val/miou": score, "val/old": 100 * b - 10 * a, "val/new": 100 * (1 - b) - 10 * a}


class Toy(Recipe):
    pipeline = "toy"
    presets: ClassVar[dict[str, dict[str, Any]]] = {"demo": {}, "small": {}}

    data: DataSettings = DataSettings()
    knobs: Knobs = Knobs()

    def plan(self, dataset, precision):
        knobs = self.knobs.model_dump()
        slow = {name: knobs.pop(name) for name in ("a", "kind", "depth")}
        knobs["gated"] *= knobs["gate"]
        values = {f"knobs.{name}": value for name, value in self.knobs} | {"seed": self.seed}
        return [
            Node("shared", Write(values={"fold": self.data.fold})),
            Node("slow", Write(values=slow | {"seed": self.seed}), {"on": "shared"}),
            Node("evaluate", Score(values=knobs, scores=scores(values)), {"on": "slow"}),
        ]

    def metric_names(self, dataset):
        return ["val/miou", "val/old", "val/new"]


RECIPE = Toy


def define(data="tiny", overrides=None, **space):
    """Return the definition of a sweep, from the fields of a space's file."""
    path = state_folder("spaces") / "space.yaml"
    path.write_text(yaml.safe_dump({"recipe": "toy"} | space, sort_keys=False))
    return define_sweep(read_space(path), data, "demo", overrides or {})


def fake_outcome(task):
    """Return the toy pipeline's outcome, without running its stages."""
    return Outcome(metrics=scores(task.values), stage_seconds=STAGE_SECONDS)


def real_worker(runner=None):
    """Return a `work` function for `drive` that runs each task's stages in this process."""
    runner = runner or Runner()
    return lambda task: run_task(runner, task.model_copy(update={"precision": "float32"}))


def drive(
    definition, trials=None, *, work=fake_outcome, name="s", workers=1, crash_after=None, **budget
):
    """Run a sweep's driver, with `work` in place of Ray's workers, and return the record.

    Running trials finish in a seeded, random order. After `crash_after` of them the driver stops,
    and leaves the running ones unfinished. If a task validates, `work` also gets `should_stop`.
    """
    rng = np.random.default_rng(0)
    running = []
    finished_count = 0
    with open_as_driver(name, definition) as record:
        no_mlflow = SimpleNamespace(queue_trial=lambda trial: None)
        driver = Driver(record, Budget(trials=trials, **budget), no_mlflow, ignore_progress)
        tasks = driver.task_source()
        while not (driver.is_done() or driver.failure):
            running += islice(iter(tasks.next_task, None), workers - len(running))
            if finished_count == crash_after:
                break
            task = running.pop(rng.integers(len(running)))
            should_stop = partial(driver.is_behind, task.number)
            outcome = work(task, should_stop) if task.validate_at else work(task)
            tasks.finish(task.number, outcome)
            finished_count += 1
    return record


def distinct(trials, *keys):
    """Return the distinct combinations of the trials' values for these keys, by default all."""
    return {tuple(str(trial.params.get(key)) for key in keys or trial.params) for trial in trials}
