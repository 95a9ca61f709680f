"""Promotes a trial of a sweep to a registered model."""

from dataclasses import replace
from functools import partial
from typing import cast

from surg.errors import UserError
from surg.home import check_name
from surg.inference.reuse import Encodings
from surg.pipeline.inputs import changed_input
from surg.pipeline.runner import Runner
from surg.progress import ReportProgress, ignore_progress
from surg.recipes.model_recipe import ModelRecipe
from surg.registry.candidate import Candidate
from surg.registry.ensemble import CrossValidated, FoldModels, Mixture, add_trials_that_help
from surg.registry.promotion import Promoted, promote
from surg.registry.trial_stages import TrialStages
from surg.registry.versions import CHAMPION, Registry, check_alias
from surg.search.cross_validation import MAX_ENSEMBLE_TRIALS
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
    """Promote a trial: by default the winner, as `models:/<sweep>@champion`.

    A cross-validated trial becomes an ensemble of its folds, unless `single` is set.
    """
    record = open_sweep(sweep)
    model = check_name(sweep if model is None else model, "model")
    alias = check_alias(alias)
    chosen = choose_trial(record, trial)
    Registry().check_may_promote(model)  # also raises a clear error if MLflow is down
    sync_if_permitted(record)
    make_candidates = partial(build_candidates, record, encodings={}, report=report)
    folds = make_candidates(chosen)
    candidate, alternative = folds[0], None
    if record.definition.space.folds and isinstance(candidate.recipe, ModelRecipe):
        # A trial that the user names is promoted by itself.
        ranked = record.ranked()[:MAX_ENSEMBLE_TRIALS] if trial is None else []
        others = [
            FoldModels(make_candidates(each)) for each in ranked if each.number != chosen.number
        ]
        alone = Mixture([FoldModels(folds)])
        mixture = add_trials_that_help(alone, others, report)
        candidate = CrossValidated.of(mixture, chosen.outcome.metrics, single=False)
        alternative = CrossValidated.of(alone, chosen.outcome.metrics, single=True)
        if single:
            candidate, alternative = alternative, candidate
    promoted = promote(candidate, model, alias, force=force, alternative=alternative, report=report)
    comparison = compare_on_test(record, chosen, make_candidates)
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


def build_candidates(
    record: Record, trial: Trial, encodings: Encodings, report: ReportProgress = ignore_progress
) -> list[Candidate]:
    """Return a trial as a candidate, or as one for each fold. Stages are fetched only when read.

    Raises:
        UserError: Weights or prompts that the trial read have changed since.
    """
    definition = record.definition
    run_id = record.note(f"mlflow/{trial.label}")
    dataset = definition.dataset()
    objective = definition.space.objective
    runner = Runner(report=report)
    candidates = []
    parts = zip(definition.fold_params(trial.params), trial.outcome.parts().items(), strict=True)
    for params, (prefix, outcome) in parts:
        recipe = definition.recipe(params)
        precision = recipe.resolve_precision(cast(Precision, outcome.precision))
        plan = recipe.full_plan(dataset, precision, diagnose=False)
        if location := changed_input(plan, definition.trial_values(params), definition.inputs):
            raise UserError(
                f"'{location}' is not what it was when the sweep '{record.name}' ran, so the "
                "model would not be the one that was scored. Restore it."
            )
        candidate = Candidate(
            identity=f"{record.note('id')}/{trial.label}",
            sweep=record.name,
            trial=trial.number,
            trial_run_id=run_id,
            params=trial.params,
            recipe=recipe,
            precision=precision,
            data=definition.dataset_name,
            dataset=dataset,
            stages=outcome.stages,
            entries=TrialStages(plan, outcome.stages, run_id, runner, prefix),
            metric=objective.metric,
            higher_is_better=objective.sign > 0,
            recorded=outcome.metrics,
            encodings=encodings,
        )
        candidates.append(candidate)
    return candidates
