import math
from types import SimpleNamespace

import pytest
from torch import nn

from surg.engine import runner
from surg.engine.cache import StageCache
from surg.errors import UserError
from surg.search import cost_estimate
from surg.search.driver import Budget
from surg.search.dry_run import estimate_sweep
from surg.search.record import sweep_names
from surg.search.strategy.confirm import request_confirmation
from tests.search.toy import define, drive, real_worker
from tests.support import TINY

GRID = {"knobs.depth": {"low": 1, "high": 3}, "knobs.b": {"choices": [0.5, 0.7]}}


def counts(result):
    """Return, by stage, how many are cached and how many are to be computed."""
    return {stage["stage"]: (stage["cached"], stage["to_compute"]) for stage in result["stages"]}


def test_a_dry_run_counts_what_is_cached_and_what_the_sweep_then_computes():
    definition = define(params=GRID, sampler="grid")
    before = estimate_sweep("s", definition, Budget(trials=50))
    assert counts(before) == {"shared": (0, 1), "slow": (0, 3), "evaluate": (0, 6)}
    assert (before["trials"], sweep_names(), list(StageCache().root.iterdir())) == (6, [], [])
    drive(definition, 3, work=real_worker())
    after = estimate_sweep("s", definition, Budget(trials=50))
    assert counts(after) == {"shared": (1, 0), "slow": (1, 1), "evaluate": (0, 3)}
    rest = drive(definition, 50, work=real_worker()).trials()[3:]
    assert sorted(s for t in rest for s in t.outcome.computed) == ["evaluate"] * 3 + ["slow"]
    assert estimate_sweep("s", definition, Budget(trials=50))["stages"] == []
    with pytest.raises(UserError, match="exists with other settings"):
        estimate_sweep("s", define(params=GRID, overrides={"seed": 1}), Budget(trials=50))


def test_long_sweeps_are_extrapolated():
    definition = define(params=GRID | {"knobs.b": {"low": 0, "high": 1}})
    result = estimate_sweep("s", definition, Budget(trials=5000))
    assert counts(result) == {"shared": (0, 1), "slow": (0, 3), "evaluate": (0, 5000)}


def test_only_the_reruns_that_a_confirmation_lacks_are_counted():
    definition = define(params=GRID, sampler="grid")
    drive(definition, work=real_worker(), confirm=request_confirmation(definition, 1, repeats=1))
    budget = Budget(trials=6, confirm=request_confirmation(definition, 1, repeats=3))
    result = estimate_sweep("s", definition, budget)
    assert (result["trials"], result["reruns"], counts(result)["slow"]) == (0, 4, (0, 4))


@pytest.fixture
def activation_clock(monkeypatch):
    """Replace the clock with a count of the convolutions' outputs, since real time is noisy."""
    computed = [0]

    def count(module, inputs, output):
        computed[0] += output.numel() if isinstance(module, nn.Conv2d) else 0

    clock = SimpleNamespace(perf_counter=lambda: computed[0] / 1e6)
    clock.time = clock.monotonic = clock.perf_counter
    for module in (cost_estimate, runner):
        monkeypatch.setattr(module, "time", clock)
    with nn.modules.module.register_module_forward_hook(count):
        yield


def test_the_estimate_from_a_few_updates_matches_a_real_training(activation_clock):
    values = TINY | {"precision": "float32", "base.max_updates": 60, "rebalance.enabled": False}
    definition = define(recipe="surgcss", set=values, configurations=[{}])

    def estimate_base(name, seconds=math.inf):
        result = estimate_sweep(name, definition, Budget(trials=1, seconds=seconds))
        return result, next(stage for stage in result["stages"] if stage["stage"] == "base")

    assert "base" in estimate_base("s", seconds=1e-9)[0]["unknown"]
    result, estimated = estimate_base("s")
    assert result["seconds"] > estimated["seconds_each"] and not result["unknown"]
    drive(definition, work=real_worker())
    result, measured = estimate_base("other")
    assert (estimated["known_by"], measured["known_by"]) == ("estimate", "cache")
    assert result["seconds"] == 0
    assert estimated["seconds_each"] == pytest.approx(measured["seconds_each"], rel=0.25)
    assert estimated["bytes_each"] == pytest.approx(measured["bytes_each"], rel=0.1)
