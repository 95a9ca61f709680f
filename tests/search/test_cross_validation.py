"""How a sweep's driver runs, pools and stops the folds of its trials."""

import numpy as np
import pytest

from surg.errors import UserError
from surg.execution.task import Outcome
from surg.metrics.counts import VideoCounts
from tests.search.toy import define, drive

FOLDS = 3
VIDEOS_PER_FOLD = 8
PARAMS = {"knobs.a": {"choices": [0.5, 0.1, 0.52, 0.9]}}


def fold_outcome(task):
    """Return counts in which both classes' IoU is about `knobs.a`, with noise for each video."""
    fold, _count = task.values["cv_fold"]
    quality = task.values["knobs.a"]
    rng = np.random.default_rng([fold, round(100 * quality)])
    ious = quality + rng.uniform(-0.08, 0.08, VIDEOS_PER_FOLD)
    errors = np.rint(500 * (1 - ious) / ious).astype(np.int64)
    tables = {
        "videos": fold + FOLDS * np.arange(VIDEOS_PER_FOLD),
        "confusion": np.array([[[1000, wrong], [wrong, 1000]] for wrong in errors]),
    }
    return Outcome(
        metrics={"val/miou": -1, "val/old": fold},
        counts=VideoCounts.of(tables, ["background", "tool"], [1], []).pack(),
        stages={"shared": "same", "slow": f"{quality}/{fold}"},
        stage_seconds={"shared": 100, "slow": 10},
        seconds=10,
    )


def recording(tasks, work=fold_outcome):
    return lambda task: tasks.append(task) or work(task)


@pytest.mark.parametrize("workers", [1, 2, 7])
def test_a_trial_pools_its_folds_in_whatever_order_they_end(workers):
    tasks = []
    definition = define(params=PARAMS, folds=FOLDS, sampler="grid")
    trials = drive(definition, work=recording(tasks), workers=workers).trials()
    assert len(tasks) == FOLDS * len(trials) == 12
    assert {(task.values["cv_fold"][0], task.values["seed"]) for task in tasks} == {
        (fold, fold) for fold in range(FOLDS)
    }
    for trial in trials:
        counts = VideoCounts.unpack(trial.outcome.counts)
        hits, true, predicted = counts.tables["overlaps"].sum(0)
        assert counts.videos == list(range(FOLDS * VIDEOS_PER_FOLD))
        assert trial.value == pytest.approx(100 * np.mean(hits / (true + predicted - hits)))
        assert [fold.metrics["val/old"] for fold in trial.outcome.folds] == [0, 1, 2]
        assert trial.outcome.metrics["val/old"] == 1  # it has no counts, so it is the mean
        assert trial.outcome.stage_seconds == {"shared": 100, "slow": 30}


def test_a_trials_folds_run_at_the_same_time():
    definition = define(params=PARAMS, folds=FOLDS)
    assert len(drive(definition, 4, workers=FOLDS, crash_after=0).trials()) == 1


def test_a_weak_trial_stops_after_its_first_fold_and_a_close_one_does_not():
    tasks = []
    listed = [{"knobs.a": 0.1}, {"knobs.a": 0.52}, {"knobs.a": 0.9}]
    definition = define(params=PARAMS, configurations=listed, folds=FOLDS)
    trials = drive(definition, work=recording(tasks)).trials()
    assert [trial.state for trial in trials] == ["COMPLETE", "PRUNED", "COMPLETE", "COMPLETE"]
    assert sum(task.values["knobs.a"] == 0.1 for task in tasks) == 1


@pytest.mark.parametrize("workers", [1, 4])
def test_a_failed_fold_fails_only_its_trial(workers):
    def work(task):
        fails = task.values["knobs.a"] == 0.9 and task.values["cv_fold"][0] == 1
        return Outcome(error="planted") if fails else fold_outcome(task)

    definition = define(params=PARAMS, folds=FOLDS, sampler="grid")
    trials = drive(definition, work=work, workers=workers).trials()
    assert [trial.outcome.error for trial in trials] == [None, None, None, "In fold 1: planted"]


def test_a_killed_sweep_continues_with_the_same_trials():
    definition = define(params=PARAMS, folds=FOLDS, sampler="grid")
    drive(definition, work=fold_outcome, workers=2, crash_after=4)
    resumed = drive(definition, work=fold_outcome).trials()
    whole = drive(definition, work=fold_outcome, name="whole").trials()
    assert [trial.value for trial in resumed] == [trial.value for trial in whole]
    with pytest.raises(UserError, match="folds: was 3, now 4"):
        drive(define(params=PARAMS, folds=4, sampler="grid"))


def test_too_few_videos_are_refused_with_the_number_of_folds_that_would_work():
    with pytest.raises(UserError, match=r"has 12 videos\. Use --folds 12, or import more"):
        define(params=PARAMS, folds=13)
