"""Tests of what the report computes: importance, surfaces and the tree of shared stages."""

import numpy as np
import pytest

from surg.report.charts import SURFACE_CELLS, smooth_scores, surface_pairs
from surg.report.contents import TrialRow
from surg.report.importance import parameter_importance
from surg.report.sharing import stage_sharing
from tests.report.sweeps import fake_table


def random_trials(score, count=150):
    """Return random trials, scored by `score(params, rng)`. `only_a` is conditional."""
    rng = np.random.default_rng(0)
    trials = []
    for _ in range(count):
        params = {"mode": str(rng.choice(["a", "b"])), "x": rng.random(), "y": rng.random()}
        if params["mode"] == "a":
            params["only_a"] = rng.random()
        trials.append((params, score(params, rng)))
    return fake_table(trials)


def test_importance_recovers_the_shares_of_variance():
    importance = parameter_importance(random_trials(lambda p, _: 2 * p["x"] + p["y"]))
    assert list(importance.shares)[:2] == ["x", "y"]
    assert importance.shares["x"] == pytest.approx(4 / 5, abs=0.07)
    assert importance.r_squared > 0.9


def test_a_conditional_parameter_takes_no_credit_for_its_condition():
    trials = random_trials(lambda p, _: float(p["mode"] == "a"))
    assert parameter_importance(trials).shares["mode"] > 0.95


def test_importance_reports_a_poor_fit_to_noise_and_needs_enough_varied_trials():
    assert parameter_importance(random_trials(lambda _, rng: rng.random())).r_squared < 0.15
    assert parameter_importance(random_trials(lambda p, _: p["x"], 9)) is None
    assert parameter_importance(random_trials(lambda p, _: 1.0)) is None


def test_a_surface_peaks_where_the_scores_do():
    x, y = np.random.default_rng(0).random((2, 400))
    surface = smooth_scores(x, y, -((x - 0.8) ** 2) - (y - 0.3) ** 2)
    row, column = np.unravel_index(surface.argmax(), surface.shape)
    assert np.array([column, row]) / SURFACE_CELLS == pytest.approx([0.8, 0.3], abs=0.06)


def test_surfaces_are_the_papers_pairs_or_else_the_most_important_numeric_parameters():
    keys = ["fuse.top_k", "fuse.lambda", "rebalance.alpha", "rebalance.beta"]
    joint = fake_table([(dict.fromkeys(keys, n), n) for n in range(5)])
    assert list(surface_pairs(joint, []).values()) == ["top-k × λ", "α × β"]
    assert list(surface_pairs(random_trials(lambda p, _: 1), ["mode", "y", "x"])) == [("y", "x")]
    assert not surface_pairs(fake_table([({"x": 1, "y": n}, n) for n in range(5)]), [])


def test_the_tree_counts_each_stage_once():
    paths = [("d", "b1", "f1"), ("d", "b1", "f2"), ("d", "b1", "f3"), ("d", "b2", "f4"), ("d",)]
    rows = [
        TrialRow(
            number=number,
            state="COMPLETE",
            params={"rate": path[1:2], "size": 1, "share": number},
            metrics={},
            seconds=0,
            stages=dict(zip(("data", "base", "fuse"), path, strict=False)),
        )
        for number, path in enumerate(paths)
    ]
    sharing = stage_sharing(rows, {"d": 10, "b1": 100, "b2": 200, "f1": 1, "f2": 1, "f4": 1}, 1)
    assert (sharing.unshared_seconds, sharing.shared_seconds, sharing.untimed_count) == (
        553,
        313,
        1,
    )
    (data,) = sharing.branches
    shared, unshared = data.children
    (fusions,) = shared.children
    assert [
        (b.stages, b.trial_count, b.seconds, b.has_winner)
        for b in (data, shared, fusions, unshared)
    ] == [
        (["data"], 5, 10, True),
        (["base"], 3, 100, True),
        (["fuse"], 3, 2, True),
        (["base", "fuse"], 1, 201, False),
    ]
    assert (fusions.variant_count, shared.params, data.params) == (3, {"rate": ("b1",)}, {})
