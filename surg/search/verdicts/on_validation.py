"""Compares the best trial with the baseline on validation, from the stored counts per video."""

from collections.abc import Container, Mapping, Sequence
from statistics import fmean

import numpy as np

from surg.metrics.counts import Ratios, VideoCounts
from surg.metrics.verdict import Reruns, Verdict, cross_fitted_verdict
from surg.search.record import Record
from surg.search.space import Objective
from surg.search.trial import FOLD, Rerun, Trial
from surg.search.verdicts.comparison import Comparison

# A test verdict is stored in the sweep's record under this prefix and the trial's number.
TEST_NOTE_PREFIX = "test-verdict/"
TEST_NOTE_FIELD = "judgement"  # the note's field that holds the Comparison
MIN_ADVISED_CONFIRM = 3  # the smallest K for which a verdict advises `--confirm K`


def video_counts(trial: Trial) -> VideoCounts | None:
    """Return the trial's validation counts per video, if it has any."""
    return VideoCounts.unpack(trial.outcome.counts) if trial.outcome.counts else None


def metric_ratios(counts: VideoCounts | None, metric: str) -> Ratios | None:
    """Return the ratios per video for a sweep's metric, such as `val/miou`.

    Return None for a metric of another stage or dataset, which has no counts.
    """
    if counts is None or not metric.startswith("val/"):
        return None
    return counts.ratios(metric.removeprefix("val/"))


def confirmation_reruns(record: Record, trials: list[Trial]) -> dict[int, list[Trial]]:
    """Return the confirmed trials' reruns by trial number, with the best mean first.

    Every list is in the same order of seeds or folds. The result is empty unless a confirmation
    has finished and includes the baseline.
    """
    reruns: dict[int, list[Trial]] = {}
    for standing in record.final_ranking(trials):
        reruns[standing.trial.number] = [rerun for rerun in standing.reruns if rerun]
    return reruns if 0 in reruns else {}


def first_retrained_stage(trial: Trial, baseline: Trial, unseeded: Container[str]) -> str | None:
    """Return the first seeded stage that the two do not share, if there is one.

    From that stage on, their scores also differ by the luck of training.
    """
    trial_keys = trial.outcome.stages
    baseline_keys = baseline.outcome.stages
    for name in trial_keys | baseline_keys:
        if name not in unseeded and trial_keys.get(name) != baseline_keys.get(name):
            return name
    return None


def advised_confirm_count(ranked: list[Trial], number: int) -> int:
    """Return a K for which `--confirm K` reruns the trial with this number."""
    rank = [trial.number for trial in ranked].index(number) + 1
    return max(rank, MIN_ADVISED_CONFIRM)


def are_fold_reruns(runs: Sequence[Trial]) -> bool:
    return any(isinstance(run, Rerun) and FOLD in run.fresh for run in runs)


def compare_on_validation(
    record: Record, trials: list[Trial], objective: Objective | None = None
) -> Comparison:
    """Compare the baseline with the best other trial in `objective`, by default the first one."""
    first_objective = record.definition.space.objective
    objective = objective or first_objective
    metric = objective.metric
    complete = record.ranked(trials)
    baseline = next((trial for trial in complete if trial.number == 0), None)
    others = [trial for trial in complete if trial.number != 0]
    if not complete:
        return Comparison(metric=metric, obstacle="No trial is complete yet.")
    if baseline is None:
        return Comparison(metric=metric, obstacle="Trial 0, the baseline, has no score.")
    if not others:
        return Comparison(metric=metric, obstacle="No other trial is complete yet.")

    reruns = confirmation_reruns(record, trials)
    leader = max(others, key=lambda trial: objective.sign * trial.outcome.metrics[metric])
    # A confirmation reruns the best trials in the first objective, and may miss another's leader.
    reruns_apply = objective == first_objective or leader.number in reruns
    if len(reruns) < 2 or not reruns_apply:
        reruns = {}
    runs_by_trial = reruns or {trial.number: [trial] for trial in complete}
    mean_scores = {}
    for number, runs in runs_by_trial.items():
        mean_scores[number] = fmean(run.outcome.metrics[metric] for run in runs)
    baseline_score = mean_scores.pop(0)
    best = max(mean_scores, key=lambda number: objective.sign * mean_scores[number])
    scored_gain = mean_scores[best] - baseline_score

    unseeded = record.note("unseeded") or ()
    comparison = Comparison(
        metric=metric,
        trial=best,
        scored_gain=scored_gain,
        published_leads=objective.sign * scored_gain <= 0,
        reruns="folds" if reruns and are_fold_reruns(reruns[0]) else "seeds",
        retrained=first_retrained_stage(trials[best], baseline, unseeded),
        confirm=advised_confirm_count(complete, best),
    )

    all_reruns = [run for runs in reruns.values() for run in runs]
    unpacked = {run.label: video_counts(run) for run in [*complete, *all_reruns]}
    counts = {label: run_counts for label, run_counts in unpacked.items() if run_counts}
    compared = [trials[number] for number in (0, best, *reruns)]
    required = [*compared, *all_reruns]
    if any(metric_ratios(counts.get(run.label), metric) is None for run in required):
        return comparison.without_verdict(f"There are no counts per video that give {metric}.")

    def has_baseline_videos(trial: Trial) -> bool:
        return trial.label in counts and counts[trial.label].videos == counts[baseline.label].videos

    if not all(map(has_baseline_videos, compared)):
        return comparison.without_verdict("The trials were scored on different videos.")

    candidates = list(filter(has_baseline_videos, others))
    if len(runs_by_trial[0]) == 1 and not comparison.retrained:
        # Cross-fitting must not select a lucky training run in place of the best trial.
        candidates = [
            trial for trial in candidates if not first_retrained_stage(trial, baseline, unseeded)
        ]
    videos = sorted({video for run in required for video in counts[run.label].videos})
    verdict = _cross_fit(objective, baseline, candidates, reruns, counts, videos)
    return comparison.with_verdict(verdict)


def _cross_fit(
    objective: Objective,
    baseline: Trial,
    candidates: Sequence[Trial],
    reruns: Mapping[int, Sequence[Trial]],
    counts: Mapping[str, VideoCounts],
    videos: Sequence[int],
) -> Verdict:
    """Return the verdict on selecting the best of `candidates`. `counts` is keyed by run label."""

    def ratios_of(run: Trial) -> Ratios | None:
        return metric_ratios(counts[run.label].reindex(videos), objective.metric)

    def stack_ratios(runs: Sequence[Trial]) -> Ratios:
        return np.array([ratios_of(run) for run in runs])  # runs × videos × ratios × 3

    candidate_ratios: list[Ratios] = []
    rerun_ratios = {}  # by index into `candidate_ratios`
    for trial in candidates:
        ratios = ratios_of(trial)
        if ratios is None:
            continue
        if trial.number in reruns:
            rerun_ratios[len(candidate_ratios)] = stack_ratios(reruns[trial.number])
        candidate_ratios.append(ratios)
    return cross_fitted_verdict(
        np.array(candidate_ratios),
        stack_ratios([baseline])[0],
        objective.sign,
        Reruns(rerun_ratios, stack_ratios(reruns[0])) if rerun_ratios else None,
    )


def stored_test_comparisons(record: Record) -> list[Comparison]:
    """Return the comparison on the test split of each trial that has been promoted."""
    notes = [note for key, note in record.notes().items() if key.startswith(TEST_NOTE_PREFIX)]
    return [Comparison.model_validate(note[TEST_NOTE_FIELD]) for note in notes]
