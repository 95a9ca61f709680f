"""Dynamic Weight Fusion, on batch-norm layers, which have both parameters and buffers."""

import numpy as np
import pytest
import torch
from torch import nn

from surg.rebalance.dwf import FuseSettings, Fusion


def norm_layer(weight, bias, mean):
    layer = nn.BatchNorm1d(len(weight))
    values = {"weight": weight, "bias": bias, "running_mean": [mean] * len(weight)}
    layer.load_state_dict({name: torch.tensor(value) for name, value in values.items()}, False)
    return layer


def fuse(original, rebalanced, **settings):
    return Fusion(original, rebalanced).weights(FuseSettings(**settings))


@pytest.mark.parametrize(
    ("mode", "weight", "mean"),
    [
        ("weighted", [1.4, 1.7], -9),
        ("replace", [5, -1], -9),
        ("literal", [4.6, -0.7], 9),
        ("none", [1, 2], -9),
    ],
)
def test_each_mode_by_hand(mode, weight, mean):
    # Δ is (4, -3) for the weight and (2, -1) for the bias, so the top half is the weight.
    # The buffers differ by more, but are not ranked.
    original, rebalanced = norm_layer([5, -1], [5, 3], 9), norm_layer([1, 2], [3, 4], -9)
    fused = fuse(original, rebalanced, mode=mode, top_k=0.5, **{"lambda": 0.1})
    assert fused["weight"].tolist() == pytest.approx(weight)
    assert fused["bias"].tolist() == ([5, 3] if mode == "literal" else [3, 4])
    assert fused["running_mean"].tolist() == [mean, mean]


@pytest.mark.parametrize("seed", range(10))
def test_the_largest_differences_move_by_lambda(seed):
    rng = np.random.default_rng(seed)
    before, after = rng.normal(size=(2, 2, 50))
    count, strength = int(rng.integers(1, 101)), rng.uniform(0.05, 1)
    layers = norm_layer(*before, 0), norm_layer(*after, 0)
    fused = fuse(*layers, top_k=count / 100, **{"lambda": strength})
    expected = after.flatten()
    top = np.argsort(-abs(before - after).ravel())[:count]
    expected[top] = strength * before.ravel()[top] + (1 - strength) * expected[top]
    assert torch.cat([fused["weight"], fused["bias"]]).numpy() == pytest.approx(expected, abs=1e-5)


def test_ties_are_fused_together_and_at_least_one_parameter_is_fused():
    layers = norm_layer([2, -2], [1, 0], 0), norm_layer([0, 0], [0, 0], 0)
    fused = fuse(*layers, mode="replace", top_k=1e-9)
    assert (fused["weight"].tolist(), fused["bias"].tolist()) == ([2, -2], [0, 0])


def test_fusing_does_not_change_the_heads():
    fusion = Fusion(norm_layer([5, -1], [5, 3], 9), norm_layer([1, 2], [3, 4], -9))
    for mode in ("replace", "literal", "weighted"):
        fusion.weights(FuseSettings(mode=mode, top_k=1))
    assert fusion.weights(FuseSettings(mode="none"))["weight"].tolist() == [1, 2]
