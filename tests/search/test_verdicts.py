"""Tests of when a verdict needs more than one seed. The plans are real, the counts made up."""

import numpy as np
import pytest

from surg.execution.task import Outcome
from surg.metrics.counts import VideoCounts
from surg.search.strategy.affected_stages import stage_signatures
from surg.search.strategy.confirm import request_confirmation
from surg.search.verdicts.on_validation import compare_on_validation
from tests.search.toy import define, drive
from tests.support import TINY

FUSED = {"fuse.top_k": 0.5}  # shares the baseline's trained model
RETRAINED = {"rebalance.alpha": 7.0}


def run_sweep(*gains, repeats=None, top=3, **space):
    """Run a sweep from pairs of parameters and their gain, in points, on each of nine videos."""
    definition = define(
        recipe="surgcss", set=TINY, configurations=[params for params, _ in gains], **space
    )
    dataset = definition.dataset()

    def work(task):
        gain = next((gain for params, gain in gains if params.items() <= task.values.items()), 0)
        ious = np.full(9, 50) + gain
        confusion = np.array([[[0, 0], [100 - pixels, pixels]] for pixels in ious])
        counts = VideoCounts.of({"videos": np.arange(9), "confusion": confusion}, "ab", [1], [])
        return Outcome(
            metrics=dict.fromkeys(["val/miou_old", "val/miou_instruments"], ious.mean()),
            stages=stage_signatures(definition.plan(task.values, dataset, None)),
            counts=counts.pack(),
        )

    request = repeats and request_confirmation(definition, top, "seeds", repeats)
    return drive(definition, work=work, confirm=request)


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


def test_a_lucky_retrained_trial_does_not_count_towards_the_winners_gain():
    """The fusion leads by one video alone, so without that video the other trial is selected."""
    verdict = verdict_of((FUSED, np.array([45] + [0] * 8)), (RETRAINED, 4))
    assert (verdict["trial"], verdict["gain"]) == (1, pytest.approx(5))


@pytest.mark.parametrize(("top", "word"), [(1, "cannot tell"), (4, "better")])
def test_the_advised_confirmation_includes_the_best_trial_of_a_second_objective(top, word):
    gains = [({"rebalance.alpha": alpha}, gain) for alpha, gain in ((2, 1), (3, -10), (4, -20))]
    against = {"metric": "val/miou_instruments", "direction": "minimize"}
    record = run_sweep(*gains, objective="val/miou_old", against=against, repeats=2, top=top)
    comparison = compare_on_validation(record, record.trials(), record.definition.space.against[0])
    assert (comparison.trial, comparison.confirm, comparison.word) == (3, 4, word)
