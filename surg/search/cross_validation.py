"""Runs each trial of a cross-validated sweep as one task per fold, and pools their outcomes."""

import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import fmean

from surg.engine.dotted_keys import Values
from surg.execution.task import Outcome, Task, TrialSource, Validation
from surg.metrics.counts import VideoCounts, ratio_score

MAX_ENSEMBLE_TRIALS = 6  # only the best ones are tried as members

ShouldStop = Callable[[int, Outcome], bool]  # takes a trial's number, and its first folds pooled


def fold_values(values: Values, index: int, count: int) -> Values:
    """Return the recipe values that turn a trial into one of its folds."""
    # With a seed each, the folds' models differ more, which makes a better ensemble.
    return {"cv_fold": [index, count], "seed": values["seed"] + index}


def pool_folds(folds: list[Outcome]) -> Outcome:
    """Return the outcome of a trial from those of its first folds, all of which are complete.

    A score comes from the pooled counts. One that has no counts is the mean over the folds.
    """
    fold_counts = [VideoCounts.unpack(fold.counts or "") for fold in folds]
    counts = VideoCounts.join(fold_counts)
    metrics = {}
    for name in dict.fromkeys(name for fold in folds for name in fold.metrics):
        ratios = counts.ratios(name.removeprefix("val/")) if name.startswith("val/") else None
        if ratios is None:
            metrics[name] = fmean(fold.metrics[name] for fold in folds if name in fold.metrics)
        elif math.isfinite(score := float(ratio_score(ratios.sum(0)))):
            metrics[name] = score

    stage_seconds = {}
    for name in folds[0].stage_seconds:  # a stage that the folds share counts once
        seconds_by_key = {fold.stages[name]: fold.stage_seconds[name] for fold in folds}
        stage_seconds[name] = sum(seconds_by_key.values())
    return Outcome(
        metrics=metrics,
        stages=folds[0].stages,
        counts=counts.pack(),
        stage_seconds=stage_seconds,
        computed=list(dict.fromkeys(name for fold in folds for name in fold.computed)),
        seconds=sum(fold.seconds for fold in folds),
        precision=folds[0].precision,
        only_background=all(fold.only_background for fold in folds),
        folds=[  # each keeps only the list of its videos, since the pooled counts have their rows
            fold.model_copy(update={"counts": replace(its_counts, tables={}).pack()})
            for fold, its_counts in zip(folds, fold_counts, strict=True)
        ],
    )


@dataclass
class _RunningTrial:
    task: Task
    waiting: deque[int]  # the folds that have not started
    running: set[int] = field(default_factory=set)
    complete: dict[int, Outcome] = field(default_factory=dict)  # by fold
    ending: Outcome | None = None  # why it ends early


class CrossValidation:
    """Stands between Tune and a sweep's driver. To Tune, each fold is a trial.

    Folds of the oldest trial go first, so several workers finish it together.
    """

    def __init__(self, trials: TrialSource, fold_count: int, should_stop: ShouldStop) -> None:
        self._trials = trials
        self._fold_count = fold_count
        self._should_stop = should_stop
        self._running: dict[int, _RunningTrial] = {}  # by the trial's number
        self._task_numbers = itertools.count()
        self._folds: dict[int, tuple[_RunningTrial, int]] = {}  # by the number of the fold's task

    @property
    def failure(self) -> str | None:
        return self._trials.failure

    def is_done(self) -> bool:
        return self._trials.is_done()

    def is_behind(self, number: int, validation: Validation) -> bool:
        return False  # a trial stops only between its folds

    def next_task(self) -> Task | None:
        """Start the next fold and return its task, or return None if none can start now."""
        trial = next((trial for trial in self._running.values() if trial.waiting), None)
        if trial is None:
            task = self._trials.next_task()
            if task is None:
                return None
            trial = self._running[task.number] = _RunningTrial(task, deque(range(self._fold_count)))
        fold = trial.waiting.popleft()
        trial.running.add(fold)
        number = next(self._task_numbers)
        self._folds[number] = (trial, fold)
        task = trial.task
        changes = {
            "number": number,
            "values": task.values | fold_values(task.values, fold, self._fold_count),
            "validate_at": {},
            # Once a fold is complete, giving up would waste it.
            "time_limit": None if trial.complete else task.time_limit,
        }
        return task.model_copy(update=changes)

    def requeue(self, number: int) -> None:
        trial, fold = self._folds.pop(number)
        trial.running.remove(fold)
        trial.waiting.appendleft(fold)
        self._end_if_due(trial)

    def finish(self, number: int, outcome: Outcome) -> None:
        """Record a fold's outcome. After the last fold, a failure or pruning, end its trial."""
        trial, fold = self._folds.pop(number)
        trial.running.remove(fold)
        if outcome.error or outcome.pruned:
            if outcome.error and not outcome.fatal:
                outcome.error = f"In fold {fold}: {outcome.error}"
            trial.ending = trial.ending or outcome
        else:
            trial.complete[fold] = outcome
            if trial.waiting and not trial.ending:
                pooled = pool_folds(list(trial.complete.values()))
                if self._should_stop(trial.task.number, pooled):
                    trial.ending = Outcome(pruned=True, precision=outcome.precision)
        self._end_if_due(trial)

    def _end_if_due(self, trial: _RunningTrial) -> None:
        if trial.ending:
            trial.waiting.clear()
        if trial.running or trial.waiting:
            return
        number = trial.task.number
        del self._running[number]
        folds = [trial.complete[fold] for fold in sorted(trial.complete)]
        if trial.ending:
            trial.ending.seconds += sum(fold.seconds for fold in folds)
        self._trials.finish(number, trial.ending or pool_folds(folds))
