import numpy as np
import pytest
from scipy import stats

from surg.metrics.paired_runs import paired_p_value


@pytest.mark.parametrize("count", [2, 3, 10])
def test_on_seeds_it_is_scipys_paired_t_test(count):
    ours, theirs = np.random.default_rng(count).normal(70, 2, (2, count))
    assert paired_p_value(list(ours - theirs)) == pytest.approx(
        stats.ttest_rel(ours, theirs).pvalue
    )


def test_on_five_folds_the_statistic_shrinks_by_a_third():
    differences = [1.0, 2.5, 0.5, 3.0, 1.5]
    # (1/5 + 1/4) / (1/5) is 1.5 squared.
    statistic = stats.ttest_1samp(differences, 0).statistic / 1.5
    expected = stats.f.sf(statistic**2, 1, 4)
    assert paired_p_value(differences, are_folds=True) == pytest.approx(expected)


@pytest.mark.parametrize("differences", [[], [1.0], [0.0, 0.0], [0.3, 0.1 + 0.2]])
def test_differences_that_do_not_vary_have_no_p_value(differences):
    assert paired_p_value(differences) is None
