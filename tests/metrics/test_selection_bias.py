"""The luck of the best of several trials, against scipy and random draws."""

import numpy as np
import pytest
from scipy import stats

from surg.metrics.selection_bias import count_candidates, expected_maximum, max_t_quantile


@pytest.mark.parametrize("degrees_of_freedom", [1, 2, 3.7, 9, 40, 2000])
def test_the_quantile_for_one_trial_is_students(degrees_of_freedom):
    expected = stats.t.ppf(0.975, degrees_of_freedom)
    assert max_t_quantile(0.975, 1, degrees_of_freedom) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("count", "degrees_of_freedom"), [(3, 2), (30, 9), (2000, 40)])
def test_the_quantile_for_many_trials_matches_random_draws(count, degrees_of_freedom):
    rng = np.random.default_rng(0)
    largest = stats.norm.ppf(rng.beta(count, 1, 100_000))
    scale = np.sqrt(rng.chisquare(degrees_of_freedom, 100_000) / degrees_of_freedom)
    quantile = max_t_quantile(0.975, count, degrees_of_freedom)
    assert np.mean(largest / scale > quantile) == pytest.approx(0.025, abs=0.002)


@pytest.mark.parametrize(("count", "tabulated"), [(1, 0), (2, 0.564), (10, 1.539), (100, 2.508)])
def test_the_expected_maximum_is_near_the_tabulated_one(count, tabulated):
    assert expected_maximum(count) == pytest.approx(tabulated, abs=0.03)


@pytest.mark.parametrize(
    ("trials", "sampler", "keys", "expected"),
    [
        (30, "random", 9, 30),
        (10, "tpe", 9, 10),  # all are drawn at random
        (30, "tpe", 9, 70),
        (30, "tpe", 2, 30),  # there are few effects to add up
        (30, "gp", 9, 512),
        (1, "gp", 9, 1),
    ],
)
def test_an_adaptive_sampler_counts_as_more_trials(trials, sampler, keys, expected):
    assert count_candidates(trials, sampler, keys) == expected


def test_the_luck_of_a_huge_space_is_finite():
    assert 6 < expected_maximum(count_candidates(500, "gp", 100)) < 8
