"""The verdict on the test split, which promotion gives. The record keeps it."""

from collections.abc import Callable

import numpy as np

from surg.errors import StoppedError, UserError
from surg.metrics.counts import VideoCounts, ratio_score
from surg.metrics.verdict import paired_verdict
from surg.registry.promotion import Candidate, packaged
from surg.search.record import Record
from surg.search.trial import FOLD, Trial
from surg.search.verdicts.comparison import Comparison
from surg.search.verdicts.on_validation import (
    TEST_NOTE,
    are_folds,
    confirmed_runs,
    counts_of,
    first_retrained,
    ratios_for,
    top_that_holds,
)


def compare_on_test(
    record: Record, trial: Trial, candidate: Callable[[Trial], Candidate]
) -> Comparison:
    """If the trial and the published setting were confirmed on seeds, those runs are judged."""
    objective, trials = record.definition.space.objective, record.trials()
    metric = objective.metric.replace("val/", "test/", 1)
    about = Comparison(metric=metric, split="test", trial=trial.number or None)
    if trial.number == 0:
        return about.without_verdict("Trial 0 is the published setting itself.")
    if trials[0].state != "COMPLETE":
        return about.without_verdict("Trial 0, the published setting, has no score.")
    if ratios_for(counts_of(trial), objective.metric) is None:
        return about.without_verdict(f"There are no counts per video that give {metric}.")
    fold = record.definition.trial_values(trial.params).get(FOLD)
    if "test" not in candidate(trial).dataset.splits(fold):
        return about.without_verdict("The dataset has no test split.")

    reruns = confirmed_runs(record, trials)
    pair = [trial], [trials[0]]
    # Models of other folds may have been trained on these videos.
    if trial.number in reruns and not are_folds(reruns[0]):
        pair = reruns[trial.number], reruns[0]
    labels = [run.label for runs in pair for run in runs]
    if (noted := record.note(f"{TEST_NOTE}{trial.number}")) and noted["runs"] == labels:
        return Comparison.model_validate(noted["judgement"])

    try:
        counts = [[_test_counts(candidate(run)) for run in runs] for runs in pair]
    except (UserError, StoppedError) as error:  # the promotion itself has succeeded
        return about.without_verdict(str(error))
    if counts[0][0].videos != counts[1][0].videos:
        return about.without_verdict("The trials have different test videos.")
    ours, theirs = (
        np.array([ratios_for(run, objective.metric) for run in runs]) for runs in counts
    )
    gain = float((ratio_score(ours.sum(1)) - ratio_score(theirs.sum(1))).mean())
    if np.isnan(gain):
        return about.without_verdict(f"The test split shows no class of {metric}.")
    judgement = Comparison(
        metric=metric,
        split="test",
        trial=trial.number,
        scored_gain=gain,
        verdict=paired_verdict(ours, theirs, objective.sign),
        retrained=first_retrained(trial, trials[0], record.note("unseeded") or ()),
        confirm=top_that_holds(record.ranked(trials), trial.number),
    )
    note = {"runs": labels, "judgement": judgement.model_dump(mode="json")}
    record.set_note(f"{TEST_NOTE}{trial.number}", note)
    return judgement


def _test_counts(candidate: Candidate) -> VideoCounts:
    recipe, dataset = candidate.recipe, candidate.dataset
    with packaged(candidate) as (_, segmenter):
        _, counted = recipe.score_packaged(segmenter, candidate.entries, dataset, "test")
    return VideoCounts.of(counted, dataset.classes, *recipe.old_and_new(dataset))
