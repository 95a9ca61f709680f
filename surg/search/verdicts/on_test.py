"""Compares a promoted trial with the baseline on the test split, and stores the result."""

from collections.abc import Callable

import numpy as np

from surg.errors import StoppedError, UserError
from surg.metrics.counts import VideoCounts, ratio_score
from surg.metrics.verdict import paired_verdict
from surg.registry.candidate import Candidate
from surg.search.record import Record
from surg.search.trial import FOLD, Trial
from surg.search.verdicts.comparison import Comparison
from surg.search.verdicts.on_validation import (
    TEST_NOTE_FIELD,
    TEST_NOTE_PREFIX,
    advised_confirm_count,
    are_fold_reruns,
    confirmation_reruns,
    first_retrained_stage,
    metric_ratios,
    video_counts,
)


def compare_on_test(
    record: Record, trial: Trial, build_candidates: Callable[[Trial], list[Candidate]]
) -> Comparison:
    """Score the trial and the baseline on the test split, unless the record has the result.

    If both were confirmed on several seeds, their reruns are compared. So are the models of
    their folds, one by one.
    """
    objective = record.definition.space.objective
    trials = record.trials()
    baseline = trials[0]
    metric = objective.metric.replace("val/", "test/", 1)
    comparison = Comparison(metric=metric, split="test", trial=trial.number or None)
    if trial.number == 0:
        return comparison.without_verdict("Trial 0 is the baseline itself.")
    if baseline.state != "COMPLETE":
        return comparison.without_verdict("Trial 0, the baseline, has no score.")
    if metric_ratios(video_counts(trial), objective.metric) is None:
        return comparison.without_verdict(f"There are no counts per video that give {metric}.")
    fold = record.definition.trial_values(trial.params).get(FOLD)
    if "test" not in record.definition.dataset().splits(fold):
        return comparison.without_verdict("The dataset has no test split.")

    reruns = confirmation_reruns(record, trials)
    # Models of other folds may have been trained on these videos.
    use_reruns = trial.number in reruns and not are_fold_reruns(reruns[0])
    trial_runs = reruns[trial.number] if use_reruns else [trial]
    baseline_runs = reruns[0] if use_reruns else [baseline]
    labels = [run.label for run in [*trial_runs, *baseline_runs]]
    note_key = f"{TEST_NOTE_PREFIX}{trial.number}"
    note = record.note(note_key)
    if note and note["runs"] == labels:
        return Comparison.model_validate(note[TEST_NOTE_FIELD])

    def test_counts(runs: list[Trial]) -> list[VideoCounts]:
        return [_test_counts(candidate) for run in runs for candidate in build_candidates(run)]

    try:
        trial_counts = test_counts(trial_runs)
        baseline_counts = test_counts(baseline_runs)
    except (UserError, StoppedError) as error:  # the promotion itself has succeeded
        return comparison.without_verdict(str(error))
    if trial_counts[0].videos != baseline_counts[0].videos:
        return comparison.without_verdict("The trials have different test videos.")
    # Both are runs × videos × ratios × 3.
    trial_ratios = np.array([metric_ratios(run, objective.metric) for run in trial_counts])
    baseline_ratios = np.array([metric_ratios(run, objective.metric) for run in baseline_counts])
    gain_by_run = ratio_score(trial_ratios.sum(1)) - ratio_score(baseline_ratios.sum(1))
    gain = float(gain_by_run.mean())
    if np.isnan(gain):
        return comparison.without_verdict(f"The test split shows no class of {metric}.")

    comparison = Comparison(
        metric=metric,
        split="test",
        trial=trial.number,
        scored_gain=gain,
        verdict=paired_verdict(trial_ratios, baseline_ratios, objective.sign),
        reruns="folds" if record.definition.space.folds and not use_reruns else "seeds",
        retrained=first_retrained_stage(trial, baseline, record.note("unseeded") or ()),
        confirm=advised_confirm_count(record.ranked(trials), trial.number),
    )
    record.set_note(note_key, {"runs": labels, TEST_NOTE_FIELD: comparison.model_dump(mode="json")})
    return comparison


def _test_counts(candidate: Candidate) -> VideoCounts:
    """Run the candidate's model on the test split, and return its counts per video."""
    recipe = candidate.recipe
    dataset = candidate.dataset
    with candidate.packaged() as (_, segmenter):
        _, tables = candidate.score(segmenter, "test")
    return VideoCounts.of(tables, dataset.classes, *recipe.old_and_new(dataset))
