"""From a sweep's record to the plain data of a report."""

from collections.abc import Sequence

import numpy as np

from surg.data.phantom import NAME as PHANTOM
from surg.data.store.catalog import open_dataset
from surg.engine.dotted_keys import recipe_yaml
from surg.errors import UserError
from surg.execution.task import LATENCY
from surg.metrics.counts import ratio_score
from surg.redact import redacted
from surg.report.contents import ClassGain, Contents, Gallery, TrialRow, TrialTable
from surg.search.definition import Definition
from surg.search.record import Record
from surg.search.trial import Trial
from surg.search.verdicts.on_validation import (
    compare_on_validation,
    confirmed_runs,
    counts_of,
    stored_test_comparison,
)


def gather_trials(record: Record, trials: list[Trial]) -> TrialTable:
    space, winner = record.definition.space, record.winner(trials)
    scored = [objective for objective in space.objectives if objective.metric != LATENCY]
    return TrialTable(
        sweep=record.name,
        dataset=record.definition.dataset_name,
        is_phantom=record.definition.dataset_name == PHANTOM,
        objectives={objective.metric: objective.sign for objective in space.objectives},
        rows=[_row(trial) for trial in trials],
        winner=winner.number if winner else None,
        front=[trial.number for trial in record.front(trials)] if space.against else (),
        confirmed={
            number: [run.outcome.metrics[space.objective.metric] for run in runs]
            for number, runs in confirmed_runs(record, trials).items()
        },
        judgements=[
            *(compare_on_validation(record, trials, each) for each in scored),
            *stored_test_comparison(record),
        ],
    )


def _row(trial: Trial) -> TrialRow:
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


def gather_contents(record: Record, *, frames: bool) -> Contents:
    definition, trials = record.definition, record.trials()
    table, winner = gather_trials(record, trials), record.winner(trials)
    command, recipe, gallery, class_gains = "", "", None, []
    if winner:
        from surg.report.gallery import gallery_of  # these load torch
        from surg.report.rebuild_command import rebuild_command

        values = definition.shown_values(winner)
        command = rebuild_command(definition.pipeline, definition.dataset_name, values)
        if not _is_still_named(definition):
            command = f"# First import the sweep's data under this name again.\n{command}"
        recipe = recipe_yaml(definition.pipeline, values)
        gallery = gallery_of(definition, winner) if frames else Gallery(note="Left out on request.")
    if (best := table.judgements[0].trial) is not None:
        runs = confirmed_runs(record, trials)
        pair = (runs[best], runs[0]) if best in runs else ([trials[best]], [trials[0]])
        class_gains = _class_gains(*pair, table.metric)
    return Contents(
        trials=table,
        pipeline=definition.pipeline,
        running=record.is_live(),
        logarithmic=[key for key, parameter in definition.space.params.items() if parameter.log],
        reseeded=list(dict.fromkeys(s for each in record.standings(trials) for s in each.reseeded)),
        class_gains=class_gains,
        gallery=gallery,
        stage_seconds={
            trial.outcome.stages[name]: seconds
            for trial in trials
            for name, seconds in trial.outcome.stage_seconds.items()
        },
        command=command,
        recipe=recipe,
    )


def _is_still_named(definition: Definition) -> bool:
    try:
        return open_dataset(definition.dataset_name).digest == definition.dataset_digest
    except UserError:
        return False


def _class_gains(ours: Sequence[Trial], theirs: Sequence[Trial], metric: str) -> list[ClassGain]:
    """In the kind of IoU that the objective uses: pooled over pixels, or averaged over frames."""
    counts = [[found for run in runs if (found := counts_of(run))] for runs in (ours, theirs)]
    if not all(counts):
        return []
    is_pooled = metric.startswith(("val/miou", "val/iou/")) or "terms" not in counts[0][0].tables
    gains = []
    for class_id, name in enumerate(counts[0][0].names):
        per_class = f"{'iou' if is_pooled else 'class_iou'}/{name}"
        trial, published = (
            [
                score
                for run in runs
                if (ratios := run.ratios(per_class)) is not None
                and not np.isnan(score := float(ratio_score(ratios.sum(0))))
            ]
            for runs in counts
        )
        showing = {
            video
            for run in counts[1]
            for video, (_, true, _) in zip(run.videos, run.tables["overlaps"], strict=True)
            if true[class_id]
        }
        if trial and published:
            means = float(np.mean(trial)), float(np.mean(published))
            gains.append(
                ClassGain(name=name, trial=means[0], published=means[1], videos=len(showing))
            )
    return gains
