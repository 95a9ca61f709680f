"""The sign-flip interval, against scipy's permutation test."""

import numpy as np
import pytest
from scipy import stats

from surg.metrics.sign_flip import sign_flip_interval


def p_value(contributions, alternative):
    return stats.permutation_test(
        [contributions],
        np.sum,
        permutation_type="samples",
        alternative=alternative,
        n_resamples=np.inf,
    ).pvalue


def unequal_pairs(count):
    rng = np.random.default_rng(count)
    weights = rng.lognormal(0, 1, count)
    return rng.normal(3, 2, count) * weights, weights


@pytest.mark.parametrize("count", [6, 9, 12])
def test_the_bounds_are_where_the_permutation_test_starts_to_reject(count):
    contributions, weights = unequal_pairs(count)
    low, high, tail = sign_flip_interval(contributions, weights, 0.025)
    assert tail == 0.025
    for bound, outward, alternative in ((low, -1e-7, "greater"), (high, 1e-7, "less")):
        outside = p_value(contributions - (bound + outward) * weights, alternative)
        inside = p_value(contributions - (bound - outward) * weights, alternative)
        assert outside <= 0.025 < inside


def test_five_pairs_give_their_range_and_its_lower_confidence():
    differences = np.array([1.0, 4, 2, 8, 3])
    assert sign_flip_interval(differences, np.ones(5), 0.025) == (1, 8, 1 / 32)


def test_sampled_flips_of_many_equal_pairs_give_nearly_the_t_interval():
    differences = np.random.default_rng(0).normal(3, 2, 60)
    *bounds, _ = sign_flip_interval(differences, np.ones(60), 0.025)
    expected = stats.ttest_1samp(differences, 0).confidence_interval()
    assert bounds == pytest.approx(expected, abs=0.04)


def test_a_pair_without_weight_is_left_out():
    contributions, weights = unequal_pairs(7)
    padded = sign_flip_interval(np.append(contributions, 0), np.append(weights, 0), 0.025)
    assert padded == sign_flip_interval(contributions, weights, 0.025)
