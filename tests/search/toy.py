"""A pipeline of three instant stages, and a sweep's driver at work in this process."""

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
from surg.search.define import define_sweep, read_space
from surg.search.driver import Budget, Driver
from surg.search.record import drive_sweep
from surg.settings import Settings

SECONDS = {"shared": 500.0, "slow": 100.0, "evaluate": 0.1}


class Knobs(Settings):
    """Neither its name nor theirs says which stage reads them."""

    a: float = 0.5
    kind: str = "plain"
    depth: int = 1
    b: float = 0.5
    gate: float = 0.0
    gated: float = 0.5  # idle while the gate is 0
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
    """Best at a = 0.3 and b = 0.7. On seed 0, and only there, depth 3 is lucky."""
    a, b, depth = (values[f"knobs.{name}"] for name in ("a", "b", "depth"))
    luck = 10 * (depth == 3 and values["seed"] == 0)
    score = 90 - 50 * abs(a - 0.3) - 20 * abs(b - 0.7) - abs(depth - 2) + luck + values["seed"] / 10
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
    path = state_folder("spaces") / "space.yaml"
    path.write_text(yaml.safe_dump({"recipe": "toy"} | space, sort_keys=False))
    return define_sweep(read_space(path), data, "demo", overrides or {})


def imagined(task):
    """The toy's outcome, without running it."""
    return Outcome(metrics=scores(task.values), stage_seconds=SECONDS)


def performed(runner=None):
    runner = runner or Runner()
    return lambda task: run_task(runner, task.model_copy(update={"precision": "float32"}))


def drive(definition, trials=None, *, work=imagined, name="s", workers=1, die_after=None, **budget):
    """Trials end in a seeded, random order. A driver that dies leaves its running ones behind."""
    rng, running, ended = np.random.default_rng(0), [], 0
    with drive_sweep(name, definition) as record:
        no_mirror = SimpleNamespace(show=lambda trial: None)
        driver = Driver(record, Budget(trials=trials, **budget), no_mirror, ignore_progress)
        driver.concurrency = workers
        while not (driver.is_done() or driver.should_stop()):
            running += iter(driver.next_task, None)
            if ended == die_after:
                break
            task = running.pop(rng.integers(len(running)))
            driver.finish(task.number, work(task))
            ended += 1
    return record


def distinct(trials, *keys):
    return {tuple(str(trial.params.get(key)) for key in keys or trial.params) for trial in trials}
