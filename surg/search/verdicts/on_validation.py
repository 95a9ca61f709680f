"""A sweep's verdict within validation, from the counts that its record keeps."""

from collections.abc import Container, Sequence
from statistics import fmean

import numpy as np

from surg.metrics.counts import Ratios, VideoCounts
from surg.metrics.verdict import Reruns, cross_fitted_verdict
from surg.search.record import Record
from surg.search.space import Objective
from surg.search.trial import FOLD, Rerun, Trial
from surg.search.verdicts.comparison import Comparison

TEST_NOTE = "test-verdict/"  # and a trial's number
LEAST_CONFIRMED = 3  # the K that a verdict advises


def counts_of(trial: Trial) -> VideoCounts | None:
    return VideoCounts.unpack(trial.outcome.counts) if trial.outcome.counts else None


def ratios_for(counts: VideoCounts | None, metric: str) -> Ratios | None:
    """`metric` as a sweep names it. Those of other stages or datasets have no counts."""
    if counts is None or not metric.startswith("val/"):
        return None
    return counts.ratios(metric.removeprefix("val/"))


def confirmed_runs(record: Record, trials: list[Trial]) -> dict[int, list[Trial]]:
    """Trial number → its reruns, which pair up; the best mean comes first.

    Empty unless a settled confirmation holds the published setting.
    """
    runs: dict[int, list[Trial]] = {
        standing.trial.number: [rerun for rerun in standing.reruns if rerun]
        for standing in record.settled(trials)
    }
    return runs if 0 in runs else {}


def first_retrained(trial: Trial, published: Trial, unseeded: Container[str]) -> str | None:
    """The first seeded stage that the two do not share. From there on, each has its own luck."""
    ours, theirs = trial.outcome.stages, published.outcome.stages
    apart = (name for name in ours | theirs if ours.get(name) != theirs.get(name))
    return next((name for name in apart if name not in unseeded), None)


def top_that_holds(ranked: list[Trial], number: int) -> int:
    return max([trial.number for trial in ranked].index(number) + 1, LEAST_CONFIRMED)


def are_folds(runs: Sequence[Trial]) -> bool:
    return any(isinstance(run, Rerun) and FOLD in run.fresh for run in runs)


def compare_on_validation(
    record: Record, trials: list[Trial], objective: Objective | None = None
) -> Comparison:
    """On the trial that is best in `objective`, by default the first one."""
    objective = objective or record.definition.space.objective
    metric, complete = objective.metric, record.ranked(trials)
    published = next((trial for trial in complete if trial.number == 0), None)
    others = [trial for trial in complete if trial.number]
    if not complete:
        return Comparison(metric=metric, obstacle="No trial is complete yet.")
    if published is None:
        return Comparison(metric=metric, obstacle="Trial 0, the published setting, has no score.")
    if not others:
        return Comparison(metric=metric, obstacle="No other trial is complete yet.")

    reruns, unseeded = confirmed_runs(record, trials), record.note("unseeded") or ()
    leader = max(others, key=lambda trial: objective.sign * trial.outcome.metrics[metric])
    # A confirmation goes by the first objective, and may have passed over another's leader.
    is_first = objective == record.definition.space.objective
    if len(reruns) < 2 or not (is_first or leader.number in reruns):
        reruns = {}
    runs = reruns or {trial.number: [trial] for trial in complete}
    means = {n: fmean(run.outcome.metrics[metric] for run in its) for n, its in runs.items()}
    best = max((n for n in means if n), key=lambda number: objective.sign * means[number])
    about = Comparison(
        metric=metric,
        trial=best,
        scored_gain=means[best] - means[0],
        published_leads=objective.sign * (means[best] - means[0]) <= 0,
        reruns="folds" if reruns and are_folds(reruns[0]) else "seeds",
        retrained=first_retrained(trials[best], published, unseeded),
        confirm=top_that_holds(complete, best),
    )
    everyone = [*complete, *(run for its in reruns.values() for run in its)]
    counts = {trial.label: found for trial in everyone if (found := counts_of(trial))}
    needed = [published.label, *(str(n) for n in (best, *reruns))]
    needed += [run.label for its in reruns.values() for run in its]
    if any(ratios_for(counts.get(label), metric) is None for label in needed):
        return about.without_verdict(f"There are no counts per video that give {metric}.")
    if any(counts[str(n)].videos != counts["0"].videos for n in (best, *reruns)):
        return about.without_verdict("The trials were scored on different videos.")

    videos = sorted({video for label in needed for video in counts[label].videos})

    def ratios(trial: Trial) -> Ratios | None:
        return ratios_for(counts[trial.label].on(videos), metric)

    def stacked(some: Sequence[Trial]) -> Ratios:
        return np.array([ratios(trial) for trial in some])

    paired = [
        t for t in others if t.label in counts and counts[t.label].videos == counts["0"].videos
    ]
    if len(runs[0]) == 1 and not about.retrained:  # no part may pick a lucky training instead
        paired = [t for t in paired if not first_retrained(t, published, unseeded)]
    searched = {t.number: table for t in paired if (table := ratios(t)) is not None}
    again = {at: stacked(reruns[number]) for at, number in enumerate(searched) if number in reruns}
    return about.with_verdict(
        cross_fitted_verdict(
            np.array(list(searched.values())),
            stacked([published])[0],
            objective.sign,
            Reruns(again, stacked(reruns[0])) if again else None,
        )
    )


def stored_test_comparison(record: Record) -> list[Comparison]:
    """The verdicts of the trials that have been promoted."""
    noted = (note for key, note in record.notes().items() if key.startswith(TEST_NOTE))
    return [Comparison.model_validate(note["judgement"]) for note in noted]
