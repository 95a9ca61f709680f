"""The verdict's interval, against t-tests and simulated sweeps."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.verdict import COMMON, Scenario, simulate
from surg.metrics.counts import ratio_score
from surg.metrics.verdict import Reruns, cross_fitted_verdict, gain_by_video, paired_verdict
from surg.search.verdicts.comparison import Comparison, format_signed


def ratios(scores, sizes=1000.0):
    """Build ratios from IoUs in percent (… × videos × classes). A size of 0 hides a class."""
    scores, sizes = np.broadcast_arrays(np.asarray(scores, float), sizes)
    return np.stack([scores / 100 * sizes, sizes, sizes], -1)


def one_class(scores):
    return ratios(np.asarray(scores)[..., None])


def random_ratios(rng):
    denominator = rng.integers(1, 900, (9, 5)) * (rng.random((9, 5)) < 0.3)
    return np.stack([denominator * rng.random((9, 5)), denominator, denominator], -1)


@pytest.mark.parametrize("seed", range(20))
def test_gains_by_video_add_up_even_when_the_models_score_different_classes(seed):
    rng = np.random.default_rng(seed)
    trial, baseline = random_ratios(rng), random_ratios(rng)

    def score(table):
        return 100 * np.mean(
            [numerator / denominator for numerator, denominator, _ in table.sum(0) if denominator]
        )

    assert gain_by_video(trial, baseline).sum() == pytest.approx(score(trial) - score(baseline))
    assert gain_by_video(baseline, trial) == pytest.approx(-gain_by_video(trial, baseline))


def test_on_videos_of_one_size_the_interval_is_the_paired_t_interval():
    rng = np.random.default_rng(1)
    baseline = rng.uniform(30, 80, 9)
    trial = baseline + rng.normal(1.5, 1, 9)
    verdict = paired_verdict(one_class([trial]), one_class([baseline]))
    low, high = stats.ttest_rel(trial, baseline).confidence_interval()
    assert (verdict.word, verdict.videos, verdict.runs) == ("better", 9, 1)
    assert verdict.gain == pytest.approx((low + high) / 2)
    assert verdict.high - verdict.low == pytest.approx(high - low, rel=0.04)


def test_when_only_seeds_differ_the_interval_is_their_t_interval():
    gains = np.array([0.4, 1.9, 1.0])
    verdict = paired_verdict(one_class(50 + gains[:, None] * np.ones(8)), one_class([[50] * 8] * 3))
    low, high = stats.ttest_1samp(gains, 0).confidence_interval()
    assert (verdict.word, verdict.runs) == ("cannot tell", 3)
    assert verdict.high - verdict.low == pytest.approx(high - low, rel=0.04)


@pytest.mark.parametrize(
    ("shift", "sign", "word"),
    [(3, 1, "better"), (-3, 1, "worse"), (3, -1, "worse"), (-3, -1, "better")],
)
def test_the_verdict_follows_the_objectives_direction(shift, sign, word):
    rng = np.random.default_rng(2)
    baseline = rng.uniform(30, 80, 8)
    trials = one_class(baseline + shift + rng.normal(0, 0.3, (20, 8)))
    assert cross_fitted_verdict(trials, one_class(baseline), sign).word == word
    assert paired_verdict(trials[:1], one_class([baseline]), sign).word == word


def test_a_lower_score_is_selected_when_lower_is_better():
    trials = one_class([[55] * 8, [46] * 8])
    assert cross_fitted_verdict(trials, one_class([50] * 8), -1).gain == pytest.approx(-4)


@pytest.mark.parametrize(
    ("video_count", "word"), [(1, "cannot tell"), (4, "cannot tell"), (9, "better")]
)
def test_only_videos_that_contain_the_class_count(video_count, word):
    sizes = 1000.0 * (np.arange(10) < video_count)[:, None]
    verdict = cross_fitted_verdict(ratios([[[90]] * 10], sizes), ratios([[10]] * 10, sizes))
    assert (verdict.word, verdict.videos) == (word, video_count)
    assert (verdict.low is None) == (word == "cannot tell")


def test_a_large_gain_on_a_class_in_two_videos_is_not_significant():
    sizes = np.full((10, 2), 1000.0)
    sizes[2:, 1] = 0
    trial, baseline = ratios([[50, 80]], sizes), ratios([[50, 20]], sizes)
    verdict = paired_verdict(trial[None], baseline[None])
    assert (verdict.word, verdict.gain) == ("cannot tell", pytest.approx(30))


def test_no_video_scores_a_trial_that_it_helped_to_select():
    """Each trial is much better on one video, and a little worse on all the others."""
    trials, baseline = one_class(49 + 30 * np.eye(9)), one_class([50] * 9)
    assert ratio_score(trials.sum(1)).min() > 52
    assert cross_fitted_verdict(trials, baseline).gain == pytest.approx(-1)


def test_reruns_select_the_winner_and_give_its_gain():
    searched, baseline = one_class([[58] * 8, [55] * 8, [40] * 8]), one_class([50] * 8)
    reruns = Reruns(
        {0: one_class([[50] * 8] * 3), 1: one_class([[53] * 8] * 3)}, one_class([[51] * 8] * 3)
    )
    verdict = cross_fitted_verdict(searched, baseline, reruns=reruns)
    assert (verdict.gain, verdict.runs) == (pytest.approx(2), 3)


@pytest.mark.parametrize(
    "scenario",
    [Scenario(videos=8), Scenario(presence=COMMON, noisy_baseline=False), Scenario(confirmed=3)],
    ids=["rare classes", "a baseline without noise", "confirmed"],
)
def test_equal_trials_with_persistent_noise_are_rarely_called_better(scenario):
    rates = simulate(scenario, 80)
    assert rates["better"] <= 0.05
    assert rates["naive"] > 0.05  # or the simulation would prove nothing


def test_a_lucky_seed_is_not_called_better():
    unconfirmed = simulate(Scenario(seed_noise=1), 40)
    assert unconfirmed["cannot tell"] == 1
    assert unconfirmed["interval"] > 0.25
    assert simulate(Scenario(seed_noise=1, confirmed=3), 40)["better"] <= 0.05


def test_a_planted_gain_is_found_unless_the_videos_are_too_few():
    assert simulate(Scenario(gain=3), 40)["better"] >= 0.8
    assert simulate(Scenario(gain=30, videos=4), 10)["cannot tell"] == 1


def text_for(trial, baseline):
    verdict = paired_verdict(one_class([trial]), one_class([baseline]))
    comparison = Comparison(metric="test/miou", split="test", trial=7, scored_gain=verdict.gain)
    stored = comparison.with_verdict(verdict).model_dump_json()
    return Comparison.model_validate_json(stored).as_json()["text"]


def test_the_verdicts_text():
    assert text_for([52] * 6, [50] * 6) == (
        "Trial 7 is better than the baseline. Its gain in test/miou is +2.00 "
        "(95% interval +2.00 to +2.00, over 6 test videos). "
        "Both come from one training; --confirm tries others."
    )
    assert text_for([52] * 2, [50] * 2) == (
        "Cannot tell whether trial 7 beats the baseline. Its gain in test/miou is +2.00, "
        "but that rests on 2 test videos, and a verdict needs at least 5."
    )
    assert text_for([50] * 6, [50] * 6).endswith("the same test/miou on each of the 6 test videos.")
    assert [format_signed(x) for x in (12.345, 0.0031, -0.3, 0)] == [
        "+12.35",
        "+0.003",
        "-0.30",
        "+0.00",
    ]
