"""Forgetting, t-SNE and cluster separation, against values computed by hand."""

import numpy as np
import pytest

from surg.metrics.embedding import separation, tsne
from surg.metrics.forgetting import forgetting

NAN = np.nan


def test_forgetting_is_measured_from_the_first_score_and_not_the_best():
    scores = np.array([[50, NAN, NAN, NAN], [70, 0, NAN, NAN], [20, 15, 40, NAN]])
    expected = [[NAN] * 4, [-20, NAN, NAN, NAN], [30, -15, NAN, NAN]]
    np.testing.assert_array_equal(forgetting(scores), expected)


def test_separation_of_two_known_clusters():
    # Centres 10 apart, with mean radii 1 and 2. The between-cluster sum of squares is 4 × 5².
    points = np.array([[0, 1], [0, -1], [10, 2], [10, -2]], float)
    expected = {"db": (1 + 2) / 10, "ch": (100 / 1) / (10 / 2), "wcss": 10}
    assert separation(points, np.array([3, 3, 7, 7])) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("points", "labels"),
    [(np.eye(3), [1, 1, 1]), (np.eye(3), [1, 2, 3]), (np.zeros((4, 2)), [1, 1, 2, 2])],
)
def test_separation_is_left_out_where_it_is_undefined(points, labels):
    assert separation(points, np.array(labels)) == {}


def test_tsne_is_deterministic_and_keeps_clusters_apart():
    labels = np.repeat([0, 1, 2], 8)
    vectors = np.random.default_rng(0).normal(size=(24, 6)) + 20 * np.eye(6)[labels]
    points = tsne(vectors)
    assert np.array_equal(points, tsne(vectors))
    assert separation(points, labels)["db"] < 0.3


@pytest.mark.parametrize("vectors", [np.ones((1, 4)), np.ones((5, 4)), np.eye(4)[:2], np.eye(3)])
def test_tsne_takes_very_few_or_equal_points(vectors):
    points = tsne(vectors)
    assert points.shape == (len(vectors), 2)
    assert np.isfinite(points).all()
