"""Tests the stages that each incremental method plans, and which of them methods share."""

import numpy as np
import pytest

from tests.continual.toys import TRAINED_METHODS, run_toy, toy_plan


def base_key(method, options=None):
    return toy_plan(method, options)[0].key({})


def test_methods_with_the_same_base_step_share_it():
    sharing = ["ft", "lwf", "ilt", "mib", "plop", "ewf", "cat_sd", "mbs", "nest"]
    assert len({base_key(name) for name in sharing}) == 1
    assert len({base_key(name) for name in ("ft", "ewc", "lwf_mc", "rcil", "offline")}) == 5


@pytest.mark.parametrize(
    ("method", "options", "shared"),
    [
        ("ewc", {"penalty": 1}, True),
        ("ewc", {"fisher_rate": 0.5}, False),
        ("rcil", {"distillation": 1}, True),
        ("lwf_mc", {"distillation": 1}, True),
        ("ewf", {"loss": "plop"}, True),
        ("cat_sd", {"replay": 1}, False),
        ("offline", {"sampling": "uniform"}, False),
    ],
)
def test_only_options_that_affect_the_base_step_change_its_key(method, options, shared):
    assert (base_key(method, options) == base_key(method)) == shared


def test_offline_is_one_balanced_step_with_the_base_settings():
    (node,) = toy_plan("offline", base={"lr": 0.123}, lr=0.5)
    assert (node.stage.step.old, node.stage.step.new) == ((), (1, 2, 3, 4))
    assert (node.stage.schedule.lr, node.stage.schedule.sampling) == (0.123, "balanced")


def test_offline_takes_old_and_new_classes_from_the_task():
    order = ["bipolar", "grasper", "hook", "clipper"]
    values = {"data.task": "1-3", "data.class_order": order, "base.max_updates": 30}
    state = run_toy(values | {"incremental.method": "offline"})
    for stage in ("base", "evaluate"):
        metrics = state.entries[stage].metrics
        old, *new = (metrics[f"val/iou/{name}"] for name in order)
        assert old != pytest.approx(np.mean(new))
        assert metrics["val/miou_old"] == pytest.approx(old)
        assert metrics["val/miou_new"] == pytest.approx(np.mean(new))


@pytest.mark.slow
def test_rebalancing_follows_any_method():
    for method in TRAINED_METHODS:
        state = run_toy(
            {"incremental.method": method, "rebalance.enabled": True, "blend.samples": 4}
        )
        assert "rebalance" in state.entries, method
        curve = state.entries["rebalance"].manifest.curves["loss"]
        assert np.isfinite([loss for _, loss in curve]).all()
        assert 0 <= state.entries["evaluate"].metrics["val/miou"] <= 100
