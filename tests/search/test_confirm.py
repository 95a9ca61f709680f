import numpy as np
import pytest

from surg.cli.summaries import print_sweep
from surg.data.splits.cross_validation import splits_in_fold
from surg.errors import UserError
from surg.execution.task import Outcome
from surg.search.mlflow_sync import sync_to_mlflow
from surg.search.strategy.confirm import confirmation_failure, request_confirmation
from surg.search.summary import summarise
from surg.search.trial_promotion import choose_trial
from surg.tracking.store import connect
from tests.search.toy import define, drive, fake_outcome, real_worker


@pytest.fixture
def depths():
    """Trials 0 to 4 have depths 1 to 5. Depth 3 leads by luck, and depth 2 is truly the best."""
    return define(params={"knobs.depth": {"low": 1, "high": 5}}, sampler="grid")


def drive_and_confirm(definition, top, repeats=None, trials=None, **options):
    request = request_confirmation(definition, top, "seeds", repeats)
    return drive(definition, trials, confirm=request, **options)


def test_fresh_seeds_overturn_a_lucky_best_trial(depths, capsys):
    record = drive_and_confirm(depths, 2, work=real_worker())
    ranking = record.confirmation_ranking()
    assert [each.trial.number for each in ranking] == [1, 2, 0]
    assert ranking[0].scores == pytest.approx([76.1, 76.2, 76.3])
    assert ranking[0].mean == pytest.approx(76.2)
    assert ranking[0].reseeded == ["slow", "evaluate"]
    assert (record.best().number, choose_trial(record, None).number) == (2, 1)
    summary = summarise(record)
    assert (summary["best"]["number"], len(summary["trials"])) == (1, 5)
    print_sweep(summary)
    assert "reseeded stage: slow, evaluate" in capsys.readouterr().out


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("crash_after", [3, 5, 7, 13])
def test_a_crash_at_any_point_neither_loses_nor_repeats_a_run(depths, crash_after, workers):
    ran = []

    def work(task):
        ran.append((task.values["knobs.depth"], task.values["seed"]))
        return fake_outcome(task)

    record = drive_and_confirm(depths, 2, work=work, workers=workers, crash_after=crash_after)
    assert record.winner() == record.best()
    record = drive_and_confirm(depths, 2, work=work, workers=workers)
    assert len(ran) == len(set(ran)) == 5 + 9
    assert [rerun.state for rerun in record.reruns()] == ["COMPLETE"] * 9


def test_a_larger_confirmation_runs_only_what_is_new(depths):
    assert len(drive_and_confirm(depths, 1, 2).reruns()) == 4
    assert len(drive_and_confirm(depths, 2, 3).reruns()) == 9
    record = drive_and_confirm(depths, 1, 1)
    assert (len(record.reruns()), len(record.confirmation_ranking())) == (9, 2)


def test_a_later_better_trial_overrides_the_confirmation(depths):
    assert drive_and_confirm(depths, 1, trials=2).winner().number == 1
    assert drive(depths).winner().number == 2


def test_a_trial_with_a_failed_rerun_ranks_last(depths):
    def work(task):
        failing = (task.values["knobs.depth"], task.values["seed"]) == (2, 1)
        return Outcome(error="injected") if failing else fake_outcome(task)

    record = drive_and_confirm(depths, 2, work=work)
    assert confirmation_failure(record) is None
    *_, last = record.confirmation_ranking()
    assert (last.trial.number, last.mean, last.scores[0]) == (1, None, None)


def test_mlflow_logs_rerun_scores_under_their_own_names(depths):
    sync_to_mlflow(drive_and_confirm(depths, 1, 1, trials=2))
    client = connect()
    runs = client.search_runs([client.get_experiment_by_name("s").experiment_id])
    metrics = {run.info.run_name: run.data.metrics for run in runs}
    assert len(metrics) == 1 + 2 + 2
    assert metrics["trial 1, seed 1"]["rerun/val/miou"] == pytest.approx(76.1)
    assert "val/miou" not in metrics["trial 1, seed 1"]
    assert metrics["s"]["best/val/miou"] == pytest.approx(76.0)


def test_mlflow_names_the_confirmed_winner_and_not_the_luckiest_trial(depths):
    record = drive_and_confirm(depths, 2, 1)
    sync_to_mlflow(record)
    tags = connect().get_run(record.note("mlflow/sweep")).data.tags
    assert (record.best().number, tags["best.trial"]) == (2, "1")


@pytest.mark.parametrize(("repeats", "count"), [(None, 5), (2, 2), (12, 12)])
def test_fold_reruns_use_no_test_video_and_validate_on_all_others(depths, repeats, count):
    request = request_confirmation(depths, 1, "folds", repeats)
    assert [fresh["seed"] for fresh in request.fresh] == list(range(1, count + 1))
    dataset = depths.dataset()
    stored = np.array(dataset.splits())
    folds = [depths.recipe(fresh).cv_fold for fresh in request.fresh]
    splits = np.array([splits_in_fold(dataset, list(stored), *fold) for fold in folds])
    assert ((splits == "test") == (stored == "test")).all()
    assert ((splits == "val").sum(0) == (stored != "test")).all()


def test_fold_reruns_run_and_resume(depths):
    request = request_confirmation(depths, 1, "folds", 2)
    drive(depths, 2, confirm=request, work=real_worker(), crash_after=3)
    record = drive(depths, 2, confirm=request, work=real_worker())
    assert [rerun.state for rerun in record.reruns()] == ["COMPLETE"] * 4
    assert "fold" in record.confirmation_ranking()[0].reseeded


@pytest.mark.parametrize(
    ("failing_seeds", "message"),
    [
        ((), None),
        ((1, 2), "Every rerun failed, the last with: injected"),
        (
            (2,),
            "Every confirmed trial has a failed rerun, the last with: injected",
        ),
    ],
)
def test_a_confirmation_that_ranks_no_trial_is_a_failure(depths, failing_seeds, message):
    def work(task):
        failing = task.values["seed"] in failing_seeds
        return Outcome(error="injected") if failing else fake_outcome(task)

    assert confirmation_failure(drive(depths)) is None
    assert confirmation_failure(drive_and_confirm(depths, 1, 2, work=work, crash_after=1)) is None
    assert confirmation_failure(drive_and_confirm(depths, 1, 2, work=work)) == message


def test_an_impossible_confirmation_is_refused(depths):
    for repeats in (1, 13):
        with pytest.raises(UserError, match="can make 2 to 12 folds"):
            request_confirmation(depths, 1, "folds", repeats)
    with pytest.raises(UserError, match="cross-validated already"):
        request_confirmation(
            define(params={"knobs.depth": {"low": 1, "high": 5}}, folds=3), 1, "folds"
        )
    with pytest.raises(UserError, match="Add --confirm K"):
        request_confirmation(depths, None, repeats=2)
    with pytest.raises(UserError, match="--confirm changes seed"):
        request_confirmation(define(params={"seed": {"low": 0, "high": 3}}), 1)
