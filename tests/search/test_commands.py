"""Tests of sweeps that run on Ray, from the command line."""

import pytest
import yaml

from surg.engine.cache import StageCache
from surg.search.record import open_sweep
from tests.execution.watching import mlflow_differences
from tests.support import TINY, TINY_OPTIONS, command, surg, surg_json

pytestmark = pytest.mark.slow


def test_the_joint_script_searches_and_confirms_on_ray():
    options = [*TINY_OPTIONS, "--name", "j", "--trials", 8, "--confirm", 1, "--repeats", 1]
    printed = command("sweeps/joint_search.py", *options).stdout
    assert "Confirmation: val/miou" in printed
    summary = surg_json("status", "j")
    first, *later = summary["trials"]
    assert [trial["state"] for trial in summary["trials"]] == ["COMPLETE"] * 8
    assert "base" in first["computed"] and not any("base" in t["computed"] for t in later)
    assert any(set(trial["computed"]) <= {"fuse", "evaluate"} for trial in later)
    winner = summary["confirmation"]["ranking"][0]
    assert winner["number"] == summary["best"]["number"]
    assert "base" in winner["reseeded"] and "data" not in winner["reseeded"]
    assert all(rerun["mlflow_run_id"] for rerun in winner["reruns"])
    assert "would run 0 trials." in surg("sweep", "joint", *options, "--dry-run").stdout
    assert len(open_sweep("j").trials()) == 8


def test_on_ray_a_weak_training_is_pruned_and_its_worker_continues(tmp_path):
    space = {
        "set": TINY | {"base.max_updates": 40, "base.lr": 0.01, "rebalance.enabled": False},
        "params": {"base.lr": {"choices": [0.01, 1e-9, 1e-10]}},
        "sampler": "grid",
        "pruning": {"after_trials": 1, "least_seconds": 0, "checks": [0.5], "percentile": 99},
    }
    path = tmp_path / "p.yaml"
    path.write_text(yaml.safe_dump(space))
    options = ["--data", "tiny", "--preset", "demo", "--name", "p", "--concurrency", 1]
    trials = surg_json("sweep", path, *options)["trials"]
    assert [trial["state"] for trial in trials] == ["COMPLETE", "PRUNED", "PRUNED"]
    good, weak, _ = open_sweep("p").trials()
    assert weak.outcome.checks["base"][0][1] < good.outcome.checks["base"][0][1]
    cache = StageCache()
    cached_keys = {folder.name for folder in cache.root.iterdir() if cache.find(folder.name)}
    assert cached_keys == set(good.outcome.stages.values())
    assert mlflow_differences("p") == []
