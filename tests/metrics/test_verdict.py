"""The verdict's interval, against t-tests and simulated sweeps."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from benchmarks.simulated_search import Search
from benchmarks.verdict import COMMON, CROSS_VALIDATED, Scenario, simulate
from surg.metrics.verdict import Verdict, cross_validated_verdict, paired_verdict
from surg.metrics.video_gains import gain_by_video, weight_by_video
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
    assert weight_by_video(trial, baseline).sum() == pytest.approx(1)


def test_differences_in_video_size_are_not_noise():
    rng = np.random.default_rng(0)
    sizes, baseline = rng.lognormal(8, 2, (8, 3)), rng.uniform(30, 80, (1, 8, 3))
    verdict = paired_verdict(ratios(baseline + 5, sizes), ratios(baseline, sizes), candidates=100)
    assert (verdict.word, verdict.low, verdict.gain, verdict.high) == ("better", 5, 5, 5)


def test_on_videos_of_one_size_the_interval_is_near_the_paired_t_interval():
    rng = np.random.default_rng(1)
    baseline = rng.uniform(30, 80, 9)
    trial = baseline + rng.normal(1.5, 1, 9)
    verdict = paired_verdict(one_class([trial]), one_class([baseline]))
    low, high = stats.ttest_rel(trial, baseline).confidence_interval()
    assert (verdict.word, verdict.videos, verdict.runs) == ("better", 9, 1)
    assert verdict.gain == pytest.approx((low + high) / 2)
    assert verdict.high - verdict.low == pytest.approx(high - low, rel=0.1)


def test_when_only_seeds_differ_the_interval_is_their_t_interval():
    gains = np.array([0.4, 1.9, 1.0])
    verdict = paired_verdict(one_class(50 + gains[:, None] * np.ones(8)), one_class([[50] * 8] * 3))
    low, high = stats.ttest_1samp(gains, 0).confidence_interval()
    assert (verdict.word, verdict.runs) == ("cannot tell", 3)
    assert (verdict.low, verdict.high) == pytest.approx((low, high), rel=1e-3)


def test_when_only_folds_differ_the_interval_is_their_t_interval():
    gains, folds = np.array([2.4, 3.9, 0.5]), np.arange(30) % 3
    trials, baseline = one_class([50 + gains[folds]]), one_class([50] * 30)
    assert paired_verdict(trials, baseline[None]).word == "better"
    verdict = cross_validated_verdict(trials, baseline, folds, candidates=1)
    expected = stats.ttest_1samp(gains, 0).confidence_interval()
    assert (verdict.word, verdict.videos, verdict.runs) == ("cannot tell", 30, 3)
    assert (verdict.low, verdict.high) == pytest.approx(expected, rel=1e-3)
    copies = cross_validated_verdict(trials.repeat(4, 0), baseline, folds, candidates=1)
    assert (copies.low, copies.high) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("shift", "sign", "word"),
    [(3, 1, "better"), (-3, 1, "worse"), (3, -1, "worse"), (-3, -1, "better")],
)
def test_the_verdict_follows_the_objectives_direction(shift, sign, word):
    rng = np.random.default_rng(2)
    baseline = rng.uniform(30, 80, 8)
    trials = one_class(baseline + shift + rng.normal(0, 0.3, (20, 8)))
    baseline = one_class([baseline])
    assert paired_verdict(trials[:1], baseline, sign, candidates=20).word == word
    folds = np.arange(8) % 4
    assert cross_validated_verdict(trials, baseline[0], folds, sign, candidates=20).word == word


@pytest.mark.parametrize("sign", [1, -1])
def test_selection_lowers_the_gain_and_moves_only_the_bound_that_it_flatters(sign):
    runs = one_class([50 + sign * np.random.default_rng(3).normal(1, 1, 9)]), one_class([[50] * 9])
    alone, selected = (paired_verdict(*runs, sign, candidates=count) for count in (1, 1000))
    assert sign * selected.gain < sign * alone.gain
    moved = (selected.low < alone.low, selected.high > alone.high)
    assert moved == (sign == 1, sign == -1)


@pytest.mark.parametrize(
    ("video_count", "word"), [(1, "cannot tell"), (4, "cannot tell"), (9, "better")]
)
def test_only_videos_that_contain_the_class_count(video_count, word):
    sizes = 1000.0 * (np.arange(10) < video_count)[:, None]
    verdict = paired_verdict(ratios([[[90]] * 10], sizes), ratios([[[10]] * 10], sizes))
    assert (verdict.word, verdict.videos) == (word, video_count)
    assert (verdict.low is None) == (word == "cannot tell")


def test_a_large_gain_on_a_class_in_two_videos_is_not_significant():
    sizes = np.full((10, 2), 1000.0)
    sizes[2:, 1] = 0
    trial, baseline = ratios([[50, 80]], sizes), ratios([[50, 20]], sizes)
    verdict = paired_verdict(trial[None], baseline[None])
    assert (verdict.word, verdict.gain) == ("cannot tell", pytest.approx(30))


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario(videos=8),
        Scenario(presence=COMMON, noisy_baseline=False),
        Scenario(confirmed=3),
        replace(CROSS_VALIDATED, videos=12, folds=3),
    ],
    ids=["rare classes", "a baseline without noise", "confirmed", "cross-validated"],
)
def test_equal_trials_with_persistent_noise_are_rarely_called_better(scenario):
    rates = simulate(scenario, 80)
    assert rates["better"] <= 0.05
    assert rates["naive"] > 0.1  # or the simulation would prove nothing


@pytest.mark.parametrize(
    ("sampler", "trials", "runs"), [("tpe", 40, 10), ("cost-aware", 40, 6), ("gp", 14, 3)]
)
def test_the_luck_that_a_real_sampler_finds_is_rarely_called_better(sampler, trials, runs):
    scenario = Scenario(search=Search(sampler, trials), search_runs=runs, size_spread=0)
    rates = simulate(scenario, 100)
    assert rates["better"] <= 0.05
    assert rates["bias"] < 0.2
    assert rates["naive"] > 0.1


def test_a_lucky_seed_is_not_called_better():
    unconfirmed = simulate(Scenario(seed_noise=1), 40)
    assert unconfirmed["cannot tell"] == 1
    assert unconfirmed["naive"] > 0.25
    assert simulate(Scenario(seed_noise=1, confirmed=3), 40)["better"] <= 0.05


def test_a_planted_gain_is_found_unless_the_videos_are_too_few():
    assert simulate(Scenario(gain=5, counted_as="tpe"), 60)["better"] >= 0.8
    assert simulate(replace(CROSS_VALIDATED, gain=5, counted_as="tpe"), 60)["better"] >= 0.8
    assert simulate(Scenario(gain=30, videos=4), 10)["cannot tell"] == 1


@pytest.mark.parametrize(
    ("low", "high", "retrained", "is_equal"),
    [
        (-0.34, 0.35, None, True),
        (0, 0, None, True),
        (-0.34, 0.6, None, False),
        (-0.6, 0.35, None, False),
        (-0.34, 0.35, "base", False),  # another seed may differ by more
        (None, None, None, False),
    ],
)
def test_a_narrow_interval_around_zero_means_practically_equal(low, high, retrained, is_equal):
    verdict = Verdict(word="cannot tell", gain=0, low=low, high=high, videos=8, runs=1)
    shown = Comparison(metric="val/miou", trial=9, verdict=verdict, retrained=retrained).as_json()
    assert shown["word"] == "cannot tell"
    assert shown["text"].startswith("Trial 9 and the baseline are practically equal.") == is_equal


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
