"""Promotes a trial of a sweep to a registered model."""

from dataclasses import replace
from functools import partial
from typing import cast

from surg.errors import UserError
from surg.home import check_name
from surg.pipeline.inputs import changed_input
from surg.pipeline.runner import Runner
from surg.progress import ReportProgress, ignore_progress
from surg.registry.promotion import Candidate, Promoted, promote
from surg.registry.trial_stages import TrialStages
from surg.registry.versions import CHAMPION, Registry, check_alias
from surg.search.mlflow_sync import sync_if_permitted
from surg.search.record import Record, open_sweep
from surg.search.trial import Trial
from surg.search.verdicts.on_test import compare_on_test
from surg.training.device import Precision


def promote_sweep(
    sweep: str,
    *,
    trial: int | None = None,
    model: str | None = None,
    alias: str = CHAMPION,
    force: bool = False,
    single: bool = False,
    report: ReportProgress = ignore_progress,
) -> Promoted:
    """Promote a trial: by default the winner, as `models:/<sweep>@champion`."""
    record = open_sweep(sweep)
    model = check_name(sweep if model is None else model, "model")
    alias = check_alias(alias)
    chosen = choose_trial(record, trial)
    Registry().check_may_promote(model)  # also raises a clear error if MLflow is down
    sync_if_permitted(record)
    make_candidate = partial(build_candidate, record, report=report)
    promoted = promote(make_candidate(chosen), model, alias, force=force, report=report)
    comparison = compare_on_test(record, chosen, make_candidate)
    return replace(promoted, verdict=comparison.as_json())


def choose_trial(record: Record, number: int | None) -> Trial:
    """Return the complete trial with this number, or the winner if `number` is None."""
    if number is None:
        winner = record.winner()
        if winner is None:
            raise UserError(
                f"The sweep '{record.name}' has no complete trial to promote. "
                f"See: surg status {record.name}"
            )
        return winner
    trial = next((trial for trial in record.trials() if trial.number == number), None)
    if trial is None or trial.state != "COMPLETE":
        problem = f"is {trial.state}, not COMPLETE" if trial else "does not exist"
        raise UserError(
            f"Trial {number} of '{record.name}' {problem}. "
            f"Choose another --trial from: surg status {record.name}"
        )
    return trial


def build_candidate(
    record: Record, trial: Trial, report: ReportProgress = ignore_progress
) -> Candidate:
    """Return a trial as a candidate for promotion. Its stages are fetched only when read.

    Raises:
        UserError: Weights or prompts that the trial read have changed since.
    """
    definition = record.definition
    run_id = record.note(f"mlflow/{trial.label}")
    recipe = definition.recipe(trial.params)
    dataset = definition.dataset()
    objective = definition.space.objective
    precision = recipe.resolve_precision(cast(Precision, trial.outcome.precision))
    plan = recipe.full_plan(dataset, precision, diagnose=False)
    if location := changed_input(plan, definition.trial_values(trial.params), definition.inputs):
        raise UserError(
            f"'{location}' is not what it was when the sweep '{record.name}' ran, so the model "
            "would not be the one that was scored. Restore it."
        )
    return Candidate(
        identity=f"{record.note('id')}/{trial.label}",
        sweep=record.name,
        trial=trial.number,
        trial_run_id=run_id,
        params=trial.params,
        recipe=recipe,
        precision=precision,
        data=definition.dataset_name,
        dataset=dataset,
        stages=trial.outcome.stages,
        entries=TrialStages(plan, trial.outcome.stages, run_id, Runner(report=report)),
        metric=objective.metric,
        higher_is_better=objective.sign > 0,
        recorded=trial.outcome.metrics,
    )
