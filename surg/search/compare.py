"""Runs a planned comparison, and collects its scores: their means, deviations and paired tests."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from surg.metrics.paired_runs import paired_p_value
from surg.pipeline.runner import Runner
from surg.progress import Progress
from surg.redact import redacted
from surg.search.compare_plan import ComparisonPlan
from surg.search.driver import run_sweep
from surg.search.record import Record
from surg.search.rescoring import score_trial
from surg.search.trial import Trial

TITLES = {
    "miou": "mIoU",
    "miou_old": "Old",
    "miou_new": "New",
    "dice": "Dice",
    "isi_iou": "ISINet IoU",
}
PER_FRAME_METRICS = ("challenge_iou", "isi_iou", "mc_iou")

Scores = dict[str, float]  # by the metric's name without its split


def run_comparison(plan: ComparisonPlan) -> dict[str, Any]:
    """Run the trials that the comparison still lacks, and return its scores."""
    record = run_sweep(plan.name, plan.definition, plan.budget())
    with Progress() as progress:
        return collect_scores(plan, record, Runner(report=progress))


def collect_scores(plan: ComparisonPlan, record: Record, runner: Runner) -> dict[str, Any]:
    """Return what `surg compare --json` prints."""
    definition = plan.definition
    by_id = {definition.configuration_id(trial.params): trial for trial in record.trials()}
    trials = [[by_id[definition.configuration_id(params)] for params in row] for row in plan.runs]
    samples = [_samples(plan, row, runner) for row in trials]
    reported = {metric for row in samples for scores in row for metric in scores}
    columns = _columns(plan, reported)
    tested = plan.metrics[0]

    rows: list[dict[str, Any]] = []
    for index, variant in enumerate(plan.variants):
        # A mean may leave out a fold that lacks a class, but not a run that failed.
        is_complete = all(trial.state == "COMPLETE" for trial in trials[index])
        scores = {
            column["metric"]: _summarise(samples[index], column["metric"], is_complete)
            for column in columns
        }
        params = {key: plan.runs[index][0][key] for key in variant.params}
        row = {
            "variant": variant.name,
            "params": redacted(params),
            **scores[tested],
            "pooled": _pooled_score(trials[index], tested) if plan.options.folds else None,
            "scores": scores,
            "trials": [trial.number for trial in trials[index]],
        }
        rows.append(row | _test_against(rows[0] if rows else None, row, bool(plan.options.folds)))

    errors = {trial.number: trial.outcome.error for row in trials for trial in row}
    return {
        "name": plan.name,
        "data": definition.dataset_name,
        "split": plan.options.split,
        "metric": tested,
        "seeds": plan.seeds,
        "folds": plan.options.folds,
        "vary": list(plan.variants[0].varied),
        "columns": columns,
        "rows": rows,
        "failed": [f"Trial {number} failed: {error}" for number, error in errors.items() if error],
    }


def _samples(plan: ComparisonPlan, trials: Sequence[Trial], runner: Runner) -> list[Scores]:
    """Return one variant's scores on each seed or, with folds, on each fold."""
    split = plan.options.split
    if not plan.options.folds:
        return [
            _split_scores(score_trial(plan.definition, trial, split, runner), split)
            for trial in trials
        ]
    if any(trial.state != "COMPLETE" for trial in trials):
        return [{}] * plan.options.folds
    # Seeds on one fold score the same videos, so together they are one sample.
    by_fold = zip(*(trial.outcome.folds for trial in trials), strict=True)
    return [_mean_scores(_split_scores(run.metrics, split) for run in runs) for runs in by_fold]


def _split_scores(metrics: Mapping[str, float], split: str) -> Scores:
    return {
        name.removeprefix(f"{split}/"): value
        for name, value in metrics.items()
        if name.startswith(f"{split}/") and math.isfinite(value)
    }


def _mean_scores(runs: Iterable[Scores]) -> Scores:
    values: dict[str, list[float]] = {}
    for scores in runs:
        for metric, value in scores.items():
            values.setdefault(metric, []).append(value)
    return {metric: fmean(each) for metric, each in values.items()}


def _pooled_score(trials: Sequence[Trial], metric: str) -> float | None:
    """Return the score over the videos of all folds together, as a mean over the seeds."""
    if any(trial.state != "COMPLETE" for trial in trials):
        return None
    return _mean_scores(_split_scores(trial.outcome.metrics, "val") for trial in trials).get(metric)


def _columns(plan: ComparisonPlan, reported: set[str]) -> list[dict[str, Any]]:
    """Return the metrics that were asked for, then Old and New, then each class's IoU."""
    summary = list(plan.metrics)
    if "miou_new" in reported:
        summary += ["miou_old", "miou_new"]
    columns = [
        {"metric": metric, "title": TITLES.get(metric, metric), "is_class": False}
        for metric in dict.fromkeys(summary)
    ]
    if not plan.options.per_class:
        return columns
    # Show the IoUs of the same kind as the tested score: per frame, or over the whole split.
    kind = "class_iou" if plan.metrics[0] in PER_FRAME_METRICS else "iou"
    return columns + [
        {"metric": f"{kind}/{name}", "title": name, "is_class": True}
        for name in plan.definition.dataset().classes
        if f"{kind}/{name}" in reported.difference(summary)
    ]


def _summarise(samples: Sequence[Scores], metric: str, is_complete: bool) -> dict[str, Any]:
    values = [scores.get(metric) for scores in samples]
    present = [value for value in values if value is not None] if is_complete else []
    return {
        "values": values,
        "mean": fmean(present) if present else None,
        "std": stdev(present) if len(present) > 1 else None,
    }


def _test_against(
    first: Mapping[str, Any] | None, row: Mapping[str, Any], are_folds: bool
) -> dict[str, float | None]:
    """Return a row's mean difference from the first row, and the p-value of that difference."""
    differences = []
    if first and first["mean"] is not None and row["mean"] is not None:
        pairs = zip(row["values"], first["values"], strict=True)
        differences = [ours - theirs for ours, theirs in pairs if None not in (ours, theirs)]
    return {
        "difference": fmean(differences) if differences else None,
        "p_value": paired_p_value(differences, are_folds=are_folds),
    }
