"""The parts of the page that compute something."""

import numpy as np
import pytest

from surg.report.charts import SURFACE_CELLS, smoothed, surface_pairs
from surg.report.contents import TrialRow
from surg.report.importance import parameter_importance
from surg.report.sharing import stage_sharing
from tests.report.sweeps import invented


def drawn(score, count=150):
    rng = np.random.default_rng(0)
    trials = []
    for _ in range(count):
        params = {"mode": str(rng.choice(["a", "b"])), "x": rng.random(), "y": rng.random()}
        params |= {"only_a": rng.random()} if params["mode"] == "a" else {}
        trials.append((params, score(params, rng)))
    return invented(trials)


def test_importance_recovers_the_shares_of_variance():
    found = parameter_importance(drawn(lambda p, _: 2 * p["x"] + p["y"]))
    assert list(found.shares)[:2] == ["x", "y"]
    assert found.shares["x"] == pytest.approx(4 / 5, abs=0.07)
    assert found.explained > 0.9


def test_a_conditional_key_takes_no_credit_for_its_condition():
    assert parameter_importance(drawn(lambda p, _: float(p["mode"] == "a"))).shares["mode"] > 0.95


def test_importance_admits_noise_and_too_little_data():
    assert parameter_importance(drawn(lambda _, rng: rng.random())).explained < 0.15
    assert parameter_importance(drawn(lambda p, _: p["x"], 9)) is None
    assert parameter_importance(drawn(lambda p, _: 1.0)) is None


def test_a_surface_peaks_where_the_scores_do():
    across, up = np.random.default_rng(0).random((2, 400))
    heights = smoothed(across, up, -((across - 0.8) ** 2) - (up - 0.3) ** 2)
    row, column = np.unravel_index(heights.argmax(), heights.shape)
    assert np.array([column, row]) / SURFACE_CELLS == pytest.approx([0.8, 0.3], abs=0.06)


def test_surfaces_are_the_published_pairs_or_else_the_numbers_that_matter_most():
    keys = ["fuse.top_k", "fuse.lambda", "rebalance.alpha", "rebalance.beta"]
    joint = invented([(dict.fromkeys(keys, n), n) for n in range(5)])
    assert list(surface_pairs(joint, []).values()) == ["top-k × λ", "α × β"]
    assert list(surface_pairs(drawn(lambda p, _: 1), ["mode", "y", "x"])) == [("y", "x")]
    assert not surface_pairs(invented([({"x": 1, "y": n}, n) for n in range(5)]), [])


def test_the_tree_counts_each_stage_once():
    paths = [("d", "b1", "f1"), ("d", "b1", "f2"), ("d", "b1", "f3"), ("d", "b2", "f4"), ("d",)]
    rows = [
        TrialRow(
            number=at,
            state="COMPLETE",
            params={"rate": path[1:2], "size": 1, "share": at},
            metrics={},
            seconds=0,
            stages=dict(zip(("data", "base", "fuse"), path, strict=False)),
        )
        for at, path in enumerate(paths)
    ]
    sharing = stage_sharing(rows, {"d": 10, "b1": 100, "b2": 200, "f1": 1, "f2": 1, "f4": 1}, 1)
    assert (sharing.alone, sharing.shared, sharing.untimed) == (553, 313, 1)
    (data,) = sharing.branches
    shared, alone = data.branches
    (fusions,) = shared.branches
    assert [
        (b.stages, b.trials, b.seconds, b.has_winner) for b in (data, shared, fusions, alone)
    ] == [
        (["data"], 5, 10, True),
        (["base"], 3, 100, True),
        (["fuse"], 3, 2, True),
        (["base", "fuse"], 1, 201, False),
    ]
    assert (fusions.variants, shared.params, data.params) == (3, {"rate": ("b1",)}, {})
