"""Compares the best trial with the baseline on validation, from the stored counts per video."""

import re
from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from surg.metrics.counts import Ratios, VideoCounts
from surg.metrics.selection_bias import count_candidates
from surg.metrics.verdict import POOLED_TRIALS, cross_validated_verdict, paired_verdict
from surg.search.record import Record
from surg.search.space import Objective
from surg.search.strategy.confirm import CV_FOLD
from surg.search.trial import FOLD, Rerun, Trial
from surg.search.verdicts.comparison import Comparison

# A test verdict is stored in the sweep's record under this prefix and the trial's number.
TEST_NOTE_PREFIX = "test-verdict/"
TEST_NOTE_FIELD = "judgement"  # the note's field that holds the Comparison
MIN_ADVISED_CONFIRM = 3  # the smallest K for which a verdict advises `--confirm K`
FOLD_PREFIX = re.compile(r"^fold-\d+/")  # of a cross-validated trial's stage names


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
        stage = FOLD_PREFIX.sub("", name)
        if stage not in unseeded and trial_keys.get(name) != baseline_keys.get(name):
            return stage
    return None


def advised_confirm_count(ranked: list[Trial], number: int) -> int:
    """Return a K for which `--confirm K` reruns the trial with this number."""
    rank = [trial.number for trial in ranked].index(number) + 1
    return max(rank, MIN_ADVISED_CONFIRM)


def are_fold_reruns(runs: Sequence[Trial]) -> bool:
    """Return whether these are reruns on folds. Earlier releases took a dataset's stored folds."""
    return _reruns_change(runs, CV_FOLD) or _reruns_change(runs, FOLD)


def _reruns_change(runs: Sequence[Trial], key: str) -> bool:
    return any(isinstance(run, Rerun) and key in run.fresh for run in runs)


def compare_on_validation(
    record: Record, trials: list[Trial], objective: Objective | None = None
) -> Comparison:
    """Compare the baseline with the best other trial in `objective`, by default the first one."""
    first_objective = record.definition.space.objective
    objective = objective or first_objective
    metric = objective.metric
    complete = record.ranked(trials)
    if not all(trial.outcome.only_background for trial in complete if trial.number):
        complete = [each for each in complete if not (each.number and each.outcome.only_background)]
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
    best_runs, baseline_runs = runs_by_trial[best], runs_by_trial[0]
    is_cross_validated = bool(baseline.outcome.folds)
    counts_folds = are_fold_reruns(baseline_runs) or (is_cross_validated and len(best_runs) == 1)
    comparison = Comparison(
        metric=metric,
        trial=best,
        scored_gain=scored_gain,
        published_leads=objective.sign * scored_gain <= 0,
        reruns="folds" if counts_folds else "seeds",
        retrained=first_retrained_stage(trials[best], baseline, unseeded),
        confirm=advised_confirm_count(complete, best),
        # A pruned trial also had its chance to be the luckiest.
        trial_count=sum(trial.uses_budget for trial in trials) - 1,
        out_of_fold=is_cross_validated or _reruns_change(baseline_runs, CV_FOLD),
    )

    if any(metric_ratios(video_counts(run), metric) is None for run in best_runs + baseline_runs):
        return comparison.without_verdict(f"There are no counts per video that give {metric}.")
    if list(map(_scored_videos, best_runs)) != list(map(_scored_videos, baseline_runs)):
        return comparison.without_verdict("The trials were scored on different videos.")

    videos = sorted({video for run in baseline_runs for video in _scored_videos(run)})
    space = record.definition.space
    candidates = count_candidates(comparison.trial_count, space.sampler, len(space.params))
    baseline_ratios = _stack_ratios(baseline_runs, metric, videos)
    folds = _fold_of_each_video(baseline_runs[0], videos) if len(baseline_runs) == 1 else None
    if folds is not None and comparison.retrained:
        ranking = sorted(mean_scores, key=lambda number: -objective.sign * mean_scores[number])
        # A trial that shares the baseline's models shows nothing of the luck of training.
        retrained = (
            runs_by_trial[number][0]
            for number in ranking
            if first_retrained_stage(trials[number], baseline, unseeded)
        )
        comparable = (run for run in retrained if _scored_videos(run) == videos)
        best_ratios = _stack_ratios(list(islice(comparable, POOLED_TRIALS)), metric, videos)
        verdict = cross_validated_verdict(
            best_ratios, baseline_ratios[0], folds, objective.sign, candidates=candidates
        )
        return comparison.with_verdict(verdict)

    verdict = paired_verdict(
        _stack_ratios(best_runs, metric, videos),
        baseline_ratios,
        objective.sign,
        candidates=candidates,
        shortlist=len(mean_scores) if reruns else 1,
    )
    if folds is not None:
        verdict = replace(verdict, runs=len(baseline.outcome.folds))
    return comparison.with_verdict(verdict)


def _scored_videos(run: Trial) -> list[int]:
    counts = video_counts(run)
    return sorted(counts.videos) if counts else []


def _stack_ratios(runs: Sequence[Trial], metric: str, videos: Sequence[int]) -> Ratios:
    """Return runs × videos × ratios × 3. Runs without counts for the metric are left out."""
    all_counts = filter(None, map(video_counts, runs))
    all_ratios = [metric_ratios(counts.reindex(videos), metric) for counts in all_counts]
    return np.array([ratios for ratios in all_ratios if ratios is not None])


def _fold_of_each_video(run: Trial, videos: Sequence[int]) -> NDArray[np.int64] | None:
    """Return the fold that held out each video, or None unless the run's folds have them all."""
    fold_of_video: dict[int, int] = {}
    for fold, outcome in enumerate(run.outcome.folds):
        if outcome.counts:
            fold_of_video |= dict.fromkeys(VideoCounts.unpack(outcome.counts).videos, fold)
    if not fold_of_video.keys() >= set(videos):
        return None
    return np.array([fold_of_video[video] for video in videos])


def stored_test_comparisons(record: Record) -> list[Comparison]:
    """Return the comparison on the test split of each trial that has been promoted."""
    notes = [note for key, note in record.notes().items() if key.startswith(TEST_NOTE_PREFIX)]
    return [Comparison.model_validate(note[TEST_NOTE_FIELD]) for note in notes]
