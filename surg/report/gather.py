"""Collects the data that a report shows from a sweep's record."""

from collections.abc import Sequence

import numpy as np

from surg.data.phantom import NAME as PHANTOM
from surg.data.store.catalog import open_dataset
from surg.engine.dotted_keys import recipe_yaml
from surg.errors import UserError
from surg.execution.task import LATENCY
from surg.metrics.counts import VideoCounts, ratio_score
from surg.redact import redacted
from surg.report.contents import ClassGain, Gallery, ReportContents, TrialRow, TrialTable
from surg.search.definition import Definition
from surg.search.record import Record
from surg.search.trial import Trial
from surg.search.verdicts.on_validation import (
    compare_on_validation,
    confirmation_reruns,
    stored_test_comparisons,
    video_counts,
)


def gather_trials(record: Record, trials: list[Trial]) -> TrialTable:
    """Collect the sweep's trials, with a verdict for each objective and each promoted trial."""
    space = record.definition.space
    winner = record.winner(trials)
    rerun_scores = {}
    for number, reruns in confirmation_reruns(record, trials).items():
        rerun_scores[number] = [rerun.outcome.metrics[space.objective.metric] for rerun in reruns]
    on_validation = [
        compare_on_validation(record, trials, objective)
        for objective in space.objectives
        if objective.metric != LATENCY
    ]
    return TrialTable(
        sweep=record.name,
        dataset=record.definition.dataset_name,
        is_phantom=record.definition.dataset_name == PHANTOM,
        objectives={objective.metric: objective.sign for objective in space.objectives},
        rows=[_trial_row(trial) for trial in trials],
        winner=winner.number if winner else None,
        front=[trial.number for trial in record.pareto_front(trials)] if space.against else (),
        rerun_scores=rerun_scores,
        comparisons=[*on_validation, *stored_test_comparisons(record)],
    )


def _trial_row(trial: Trial) -> TrialRow:
    outcome = trial.outcome
    return TrialRow(
        number=trial.number,
        state=trial.state,
        params=redacted(trial.params),
        metrics=outcome.metrics,
        seconds=outcome.seconds,
        stages=outcome.stages,
        error=outcome.error,
    )


def gather_contents(record: Record, *, frames: bool) -> ReportContents:
    """Collect all that the HTML page shows. Without `frames`, it holds no pixels of the dataset."""
    definition = record.definition
    trials = record.trials()
    table = gather_trials(record, trials)
    winner = record.winner(trials)

    command = recipe = ""
    gallery = None
    if winner:
        from surg.report.gallery import build_gallery  # these load torch
        from surg.report.rebuild_command import rebuild_command

        values = definition.shown_values(winner)
        command = rebuild_command(definition.pipeline, definition.dataset_name, values)
        if not _dataset_is_unchanged(definition):
            command = f"# First import the sweep's data under this name again.\n{command}"
        recipe = recipe_yaml(definition.pipeline, values)
        if frames:
            gallery = build_gallery(definition, winner)
        else:
            gallery = Gallery(note="Left out on request.")

    class_gains = []
    compared = table.comparisons[0].trial
    if compared is not None:
        reruns = confirmation_reruns(record, trials)
        if compared in reruns:
            class_gains = _class_gains(reruns[compared], reruns[0], table.metric)
        else:
            class_gains = _class_gains([trials[compared]], [trials[0]], table.metric)

    reseeded = [
        stage for standing in record.confirmation_ranking(trials) for stage in standing.reseeded
    ]
    stage_seconds = {}
    for trial in trials:
        for name, seconds in trial.outcome.stage_seconds.items():
            stage_seconds[trial.outcome.stages[name]] = seconds
    return ReportContents(
        trials=table,
        pipeline=definition.pipeline,
        running=record.is_running(),
        log_scale_keys=[key for key, parameter in definition.space.params.items() if parameter.log],
        reseeded_stages=list(dict.fromkeys(reseeded)),
        class_gains=class_gains,
        gallery=gallery,
        stage_seconds=stage_seconds,
        command=command,
        recipe=recipe,
    )


def _dataset_is_unchanged(definition: Definition) -> bool:
    """Return whether the dataset's name still refers to the data that the sweep used."""
    try:
        return open_dataset(definition.dataset_name).digest == definition.dataset_digest
    except UserError:
        return False


def _class_gains(
    trial_runs: Sequence[Trial], baseline_runs: Sequence[Trial], metric: str
) -> list[ClassGain]:
    """Return each class's mean IoU over the trial's runs and over the baseline's.

    The IoU is of the kind that `metric` uses: pooled over pixels, or averaged over frames.
    """
    trial_counts = list(filter(None, map(video_counts, trial_runs)))
    baseline_counts = list(filter(None, map(video_counts, baseline_runs)))
    if not trial_counts or not baseline_counts:
        return []
    has_frame_scores = "terms" in trial_counts[0].tables
    is_pooled = metric.startswith(("val/miou", "val/iou/")) or not has_frame_scores
    iou_kind = "iou" if is_pooled else "class_iou"
    gains = []
    for class_id, name in enumerate(trial_counts[0].names):
        trial_iou = _mean_score(trial_counts, f"{iou_kind}/{name}")
        baseline_iou = _mean_score(baseline_counts, f"{iou_kind}/{name}")
        if trial_iou is None or baseline_iou is None:
            continue
        gain = ClassGain(
            name=name,
            trial_iou=trial_iou,
            baseline_iou=baseline_iou,
            video_count=_count_videos_with_class(baseline_counts, class_id),
        )
        gains.append(gain)
    return gains


def _mean_score(run_counts: Sequence[VideoCounts], metric: str) -> float | None:
    """Return the metric's mean over the runs that have it, or None if none has."""
    run_ratios = [counts.ratios(metric) for counts in run_counts]
    scores = [float(ratio_score(ratios.sum(0))) for ratios in run_ratios if ratios is not None]
    scores = [score for score in scores if not np.isnan(score)]
    return float(np.mean(scores)) if scores else None


def _count_videos_with_class(run_counts: Sequence[VideoCounts], class_id: int) -> int:
    videos = set()
    for counts in run_counts:
        for video, overlaps in zip(counts.videos, counts.tables["overlaps"], strict=True):
            _, true_pixels, _ = overlaps
            if true_pixels[class_id]:
                videos.add(video)
    return len(videos)
