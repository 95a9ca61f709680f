"""Tests of when a verdict needs more than one seed. The plans are real, the counts made up."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from surg.execution.task import Outcome
from surg.metrics.counts import VideoCounts
from surg.search.record import open_as_driver
from surg.search.strategy.affected_stages import stage_signatures
from surg.search.strategy.confirm import request_confirmation
from surg.search.verdicts.on_validation import compare_on_validation
from tests.search.toy import define, drive
from tests.support import TINY

FUSED = {"fuse.top_k": 0.5}  # shares the baseline's trained model
RETRAINED = {"rebalance.alpha": 7.0}


def outcome_of(ious, videos, stages):
    confusion = np.array([[[0, 0], [100 - pixels, pixels]] for pixels in ious])
    counts = VideoCounts.of({"videos": videos, "confusion": confusion}, "ab", [1], [])
    metrics = dict.fromkeys(["val/miou_old", "val/miou_instruments"], ious.mean())
    return Outcome(metrics=metrics, stages=stages, counts=counts.pack())


def run_sweep(*gains, repeats=None, top=3, on="seeds", videos=9, name="s", **space):
    """Run a sweep from pairs of parameters and their gain, in points, on each video."""
    definition = define(
        recipe="surgcss", set=TINY, configurations=[params for params, _ in gains], **space
    )
    dataset = definition.dataset()

    def work(task):
        gain = next((gain for params, gain in gains if params.items() <= task.values.items()), 0)
        fold, _ = task.values["cv_fold"] or (0, 0)
        stages = stage_signatures(definition.plan(task.values, dataset, None))
        return outcome_of(np.full(videos, 50) + gain, np.arange(videos) + fold * videos, stages)

    request = repeats and request_confirmation(definition, top, on, repeats)
    return drive(definition, work=work, name=name, confirm=request)


def cross_validated_verdict_of(*gains, fold_counts=lambda counts: counts.pack()):
    """Store trials on 3 folds of 30 videos, from pairs of parameters and their gain by fold."""
    definition = define(
        recipe="surgcss", set=TINY, objective="val/miou_old", configurations=[FUSED]
    )
    videos = np.arange(30)
    with open_as_driver("s", definition) as record:
        for params, gain_by_fold in [({}, [0, 0, 0]), *gains]:
            keys = stage_signatures(definition.plan(params, definition.dataset(), None))
            stages = {f"fold-{fold}/{name}": keys[name] for fold in range(3) for name in keys}
            ious = 50 + np.array(gain_by_fold)[videos % 3]
            pooled = outcome_of(ious, videos, stages)
            for fold in range(3):
                counts = outcome_of(ious[fold::3], videos[fold::3], keys).counts
                pooled.folds.append(Outcome(counts=fold_counts(VideoCounts.unpack(counts))))
            record.end(record.begin(params).number, pooled)
    return compare_on_validation(record, record.trials()).as_json()


def verdict_of(*gains, **options):
    record = run_sweep(*gains, objective="val/miou_old", **options)
    return compare_on_validation(record, record.trials()).as_json()


def test_one_seed_is_enough_for_a_gain_on_the_same_trained_model():
    verdict = verdict_of((FUSED, 5), (RETRAINED, 2))
    assert (verdict["word"], verdict["trial"], verdict["retrained"]) == ("better", 1, None)


@pytest.mark.parametrize("repeats", [None, 1])
@pytest.mark.parametrize("gain", [5, -5])
def test_one_seed_cannot_tell_about_another_training(gain, repeats):
    verdict = verdict_of((RETRAINED, gain), repeats=repeats)
    assert (verdict["word"], verdict["retrained"]) == ("cannot tell", "rebalance")
    assert verdict["gain"] == pytest.approx(gain)
    assert verdict["text"].endswith("run the sweep's command again with --confirm 3.")


def test_a_stage_that_only_one_of_the_two_trains_counts_as_retrained():
    assert verdict_of(({"rebalance.enabled": False}, 5))["word"] == "cannot tell"


def test_a_confirmation_on_two_seeds_gives_a_verdict():
    verdict = verdict_of((RETRAINED, 5), repeats=2)
    assert (verdict["word"], verdict["runs"]) == ("better", 2)


def test_every_other_trial_counts_towards_the_luck_of_selection():
    fused = (FUSED, np.arange(9))
    alone = verdict_of(fused)
    among_three = verdict_of(fused, ({"fuse.top_k": 0.3}, 1), (RETRAINED, 2), name="t")
    assert alone["gain"] == alone["scored_gain"] == among_three["scored_gain"] == 4
    assert among_three["gain"] < 4 and among_three["low"] < alone["low"]
    assert "Allowing for the luck of being the best of 3 trials" in among_three["text"]


def test_too_few_validation_videos_get_the_advice_to_cross_validate():
    verdict = verdict_of((FUSED, 5), videos=3)
    assert (verdict["word"], verdict["low"]) == ("cannot tell", None)
    assert "run the sweep with --folds 5" in verdict["text"]


def test_a_confirmation_on_folds_adds_up_their_videos():
    verdict = verdict_of((RETRAINED, 5), videos=3, repeats=3, on="folds")
    assert verdict["word"] == "better"
    assert "over 9 out-of-fold videos and 3 folds" in verdict["text"]


@pytest.mark.parametrize(
    ("params", "gains", "word", "retrained"),
    [
        (RETRAINED, [9, 10, 9], "better", "rebalance"),
        (RETRAINED, [9, 1, 2], "cannot tell", "rebalance"),  # one training was lucky
        (FUSED, [9, 1, 2], "better", None),  # the two share each fold's training
    ],
)
def test_a_cross_validated_sweep_needs_no_confirmation(params, gains, word, retrained):
    verdict = cross_validated_verdict_of((params, gains))
    assert (verdict["word"], verdict["retrained"], verdict["runs"]) == (word, retrained, 3)
    assert (verdict["split"], verdict["gain"]) == ("validation", pytest.approx(np.mean(gains)))
    assert verdict["text"].endswith("over 30 out-of-fold videos and 3 folds).")


def test_trials_on_the_baselines_models_do_not_hide_the_luck_of_training():
    fusions = [({"fuse.top_k": top_k}, [1, 1, 1]) for top_k in (0.2, 0.3, 0.4, 0.5)]
    verdict = cross_validated_verdict_of((RETRAINED, [9, 5, 7]), *fusions)
    expected = stats.ttest_1samp([9, 5, 7], 0).confidence_interval()
    assert verdict["high"] == pytest.approx(expected.high, rel=1e-3)


@pytest.mark.parametrize(
    ("fold_counts", "word"),
    [(lambda counts: replace(counts, tables={}).pack(), "better"), (lambda _: None, "cannot tell")],
    ids=["only the videos", "nothing"],
)
def test_the_folds_must_say_which_videos_they_held_out(fold_counts, word):
    verdict = cross_validated_verdict_of((RETRAINED, [9, 10, 9]), fold_counts=fold_counts)
    assert verdict["word"] == word


@pytest.mark.parametrize(("top", "word"), [(1, "cannot tell"), (4, "better")])
def test_the_advised_confirmation_includes_the_best_trial_of_a_second_objective(top, word):
    gains = [({"rebalance.alpha": alpha}, gain) for alpha, gain in ((2, 1), (3, -10), (4, -20))]
    against = {"metric": "val/miou_instruments", "direction": "minimize"}
    record = run_sweep(*gains, objective="val/miou_old", against=against, repeats=2, top=top)
    comparison = compare_on_validation(record, record.trials(), record.definition.space.against[0])
    assert (comparison.trial, comparison.confirm, comparison.word) == (3, 4, word)
