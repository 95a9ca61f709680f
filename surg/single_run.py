"""Runs one recipe in this process, and logs it to MLflow. This is `surg run`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from surg.data.phantom import default_preset, find_dataset
from surg.data.store.dataset import Dataset
from surg.digests import json_digest
from surg.engine.cache import StageCache
from surg.engine.dotted_keys import recipe_yaml
from surg.engine.maintenance import known_keys, protect_stages
from surg.engine.runner import PlanState
from surg.errors import UserError
from surg.home import check_name, state_folder
from surg.pipeline.loading import build_recipe, recipe_values, resolve_recipe
from surg.pipeline.recipe import Recipe
from surg.pipeline.runner import Runner
from surg.pipeline.workspace import Workspace
from surg.progress import ReportProgress, console
from surg.redact import cause_of, redacted
from surg.tracking.permissions import explain_refusals
from surg.tracking.store import tracking_uri
from surg.training.device import best_precision

if TYPE_CHECKING:  # a run that promotes nothing need not load the registry
    from surg.registry.promotion import Promoted

RUNS_EXPERIMENT = "surg runs"


@dataclass(frozen=True)
class PromotionRequest:
    model: str
    alias: str
    force: bool


@dataclass(frozen=True)
class RunResult:
    metrics: dict[str, float]
    computed: list[str]
    reused: list[str]
    recipe: str  # YAML, with every setting
    promoted: "Promoted | None" = None


def run_recipe(
    source: str,
    data: str,
    *,
    preset: str | None,
    overrides: Mapping[str, Any],
    diagnose: bool,
    report: ReportProgress,
    promotion: PromotionRequest | None = None,
) -> RunResult:
    """Run the pipeline or recipe file `source` on a dataset, reusing cached stages."""
    pipeline, chosen = resolve_recipe(
        source, preset=preset, default_preset=default_preset(data), overrides=overrides
    )
    recipe = build_recipe(pipeline, chosen)
    recipe.check()
    workspace = Workspace()
    cache = StageCache()
    precision = recipe.resolve_precision(best_precision(workspace.device))
    dataset = find_dataset(data)
    plan = recipe.full_plan(dataset, precision, diagnose=diagnose)
    recipe.check_user_code(plan)
    if promotion:
        _check_can_promote(recipe, dataset, promotion)
    name = f"{pipeline} on {data}"

    def protect_from_pruning(*_: object) -> None:
        protect_stages(name, known_keys(plan, cache))

    protect_from_pruning()
    state = Runner(cache, workspace, report, on_computed=protect_from_pruning).run(plan)
    values = recipe_values(recipe) | {"precision": precision}
    metrics = recipe.metrics(state.entries)
    redacted_values = redacted(values)
    result = RunResult(
        metrics, state.computed, state.reused, recipe_yaml(pipeline, redacted_values)
    )
    identity = json_digest([values, [entry.key for entry in state.entries.values()]])
    # Asking MLflow whether it has the run would take longer than a cached run does.
    logged_marker = state_folder("logged") / json_digest([identity, tracking_uri()])
    if not logged_marker.exists():
        try:
            with explain_refusals("write this run"):
                _log_to_mlflow(name, identity, redacted_values, result, state)
            logged_marker.touch()
        except UserError as error:
            console.print(f"This run is not in MLflow. {error}")
        except Exception as error:  # the result is in the cache, whatever is wrong with MLflow
            console.print(f"This run is not in MLflow: {cause_of(error)}")
    if promotion is None:
        return result

    from surg.registry.candidate import Candidate
    from surg.registry.promotion import promote
    from surg.registry.trial_stages import TrialStages

    model_plan = recipe.full_plan(dataset, precision, diagnose=False)
    stages = {node.name: state.entries[node.name].key for node in model_plan}
    # A cached run has not read its weights. These entries are computed again if they are damaged.
    entries = TrialStages(model_plan, stages, None, Runner(cache, workspace, report))
    candidate = Candidate(
        identity=f"run/{json_digest(stages)}",
        sweep=None,
        trial=None,
        trial_run_id=None,
        params=dict(overrides),
        recipe=recipe,
        precision=precision,
        data=data,
        dataset=dataset,
        stages=stages,
        entries=entries,
        metric=recipe.main_metric,
        higher_is_better=True,
        recorded=metrics,
    )
    promoted = promote(
        candidate, promotion.model, promotion.alias, force=promotion.force, report=report
    )
    return replace(result, promoted=promoted)


def _check_can_promote(recipe: Recipe, dataset: Dataset, promotion: PromotionRequest) -> None:
    """Raise UserError now for whatever would otherwise stop the promotion after the training."""
    from surg.registry.versions import Registry, check_alias

    check_name(promotion.model, "model")
    check_alias(promotion.alias)
    if type(recipe).package is Recipe.package:
        raise UserError(f"Models of the {recipe.pipeline} pipeline cannot be promoted.")
    if recipe.main_metric not in recipe.metric_names(dataset):
        raise UserError(
            f"--promote compares models by {recipe.main_metric}, which this run does not measure. "
            "Set evaluate.split=val; promotion scores the test split too."
        )
    Registry().check_may_promote(promotion.model)  # also raises a clear error if MLflow is down


def _log_to_mlflow(
    name: str, identity: str, values: Mapping[str, Any], result: RunResult, state: PlanState
) -> None:
    from surg.tracking.runs import Experiment, Run
    from surg.tracking.stages import StageRuns

    run = Run(
        identity=f"run/{identity}",
        name=name,
        params=values,
        metrics=result.metrics,
        files={"recipe.yaml": result.recipe},
    )
    StageRuns().attach(run, state.entries)
    experiment = Experiment.named(RUNS_EXPERIMENT)
    experiment.load(run.identity)
    experiment.write(run)
