"""Running one recipe in this process, and logging it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from surg.data.phantom import default_preset, find_dataset
from surg.digests import json_digest
from surg.home import without_credentials
from surg.pipeline.config import build_recipe, recipe_values, resolve_recipe
from surg.pipeline.keys import recipe_yaml
from surg.pipeline.runner import Runner, Walk
from surg.pipeline.tidy import keep_result
from surg.progress import Report, console
from surg.training.device import best_precision

RUNS_EXPERIMENT = "surg runs"


@dataclass(frozen=True)
class RunResult:
    metrics: dict[str, float]
    computed: list[str]
    reused: list[str]
    recipe: str  # YAML, with every setting spelt out


def run_recipe(
    source: str,
    data: str,
    *,
    preset: str | None,
    overrides: Mapping[str, Any],
    diagnose: bool,
    report: Report,
) -> RunResult:
    pipeline, written = resolve_recipe(
        source, preset=preset, default_preset=default_preset(data), overrides=overrides
    )
    recipe = build_recipe(pipeline, written)
    recipe.check()
    runner = Runner(report=report)
    precision = recipe.resolve_precision(best_precision(runner.workspace.device))
    walk = runner.run(recipe.full_plan(find_dataset(data), precision, diagnose=diagnose))
    keep_result(f"{pipeline} on {data}", (entry.key for entry in walk.entries.values()))
    values = recipe_values(recipe) | {"precision": precision}
    metrics = recipe.metrics(walk.entries)
    result = RunResult(metrics, walk.computed, walk.reused, recipe_yaml(pipeline, values))
    if walk.computed:
        try:
            _log(f"{pipeline} on {data}", values, result, walk)
        except Exception as error:  # the result is in the cache, whatever is wrong with MLflow
            console.print(f"This run is not in MLflow: {without_credentials(str(error))[:200]}")
    return result


def _log(name: str, values: Mapping[str, Any], result: RunResult, walk: Walk) -> None:
    from surg.tracking.runs import Experiment, Run
    from surg.tracking.stages import StageRuns

    run = Run(
        identity=f"run/{json_digest([values, [entry.key for entry in walk.entries.values()]])}",
        name=name,
        params=values,
        metrics=result.metrics,
        files={"recipe.yaml": result.recipe},
    )
    StageRuns().attach(run, walk.entries)
    experiment = Experiment(RUNS_EXPERIMENT)
    experiment.load(run.identity)
    experiment.write(run)
