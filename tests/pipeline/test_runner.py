"""Runs a tiny SurgCSS recipe through the runner and the stage cache."""

import shutil

import pytest
import torch

from surg.continual.scoring import full_model_predictor, score_split
from surg.data.store.catalog import open_dataset
from surg.data.store.frames import Frames
from surg.engine import maintenance
from surg.engine.cache import MANIFEST, StageCache
from surg.engine.pruner import PrunedError, Pruner
from surg.engine.runner import PlanState
from surg.errors import UserError
from surg.models.build import BACKBONE_FILE, HEAD_FILE, load_model
from surg.models.network import Encoder
from surg.pipeline.loading import build_recipe, resolve_recipe
from surg.pipeline.runner import Runner
from surg.recipes.decode import FRAMES_FILE
from surg.search.cache_maintenance import cache_status, prune_cache
from tests.support import TINY, make_tiny

FUSED = {"fuse.top_k": 0.5, "fuse.lambda": 0.4}


def plan(values=()):
    _, preset = resolve_recipe("surgcss", preset="demo", default_preset="", overrides=TINY)
    recipe = build_recipe("surgcss", preset | dict(values))
    return recipe.full_plan(open_dataset("tiny"), "float32", diagnose=False)


@pytest.fixture(scope="module")
def finished_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("finished")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SURG_HOME", str(home))
        make_tiny()
        Runner().run(plan())
    return home


@pytest.fixture
def cached(finished_home, home):
    shutil.copytree(finished_home, home)
    state = Runner().run(plan())
    assert state.computed == []
    return state.entries


def test_a_fusion_trial_runs_the_head_alone_and_equals_a_recomputation(
    cached, tmp_path, monkeypatch
):
    runner = Runner()
    runner.run(plan({"fuse.top_k": 0.9}))
    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "forward", None)
        state = runner.run(plan(FUSED))
    assert state.computed == ["fuse", "evaluate"]
    metrics = state.entries["evaluate"].metrics
    assert metrics != cached["evaluate"].metrics

    (tmp_path / "empty").mkdir()
    recomputed = Runner(StageCache(tmp_path / "empty")).run(plan(FUSED))
    assert recomputed.reused == []
    assert recomputed.entries["evaluate"].metrics == metrics
    assert [e.digest for e in recomputed.entries.values()] == [
        e.digest for e in state.entries.values()
    ]

    files = cached["incremental-1"].path(BACKBONE_FILE), state.entries["fuse"].path(HEAD_FILE)
    model = load_model(*files, torch.device("cpu"))
    frames = Frames(cached["data"].path(FRAMES_FILE))
    scores = score_split(full_model_predictor(model, frames), frames, "val", range(7), 5)
    assert scores.metrics == metrics


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, lambda p: p.write_bytes(b""), lambda p: p.unlink()])
@pytest.mark.parametrize("part", ["file", "manifest"])
def test_a_damaged_entry_is_computed_again(cached, damage, part):
    entry = cached["rebalance"]
    damage(entry.path(HEAD_FILE) if part == "file" else StageCache().root / entry.key / MANIFEST)
    state = Runner().run(plan(FUSED))
    assert state.computed == ["rebalance", "fuse", "evaluate"]
    assert state.entries["rebalance"].digest == entry.digest


def test_an_entry_of_a_newer_format_is_refused(cached):
    path = StageCache().root / cached["base"].key / MANIFEST
    path.write_text(path.read_text().replace('"format": 1', '"format": 2', 1))
    with pytest.raises(UserError, match="newer surg"):
        Runner().run(plan())


def test_a_pruned_stage_leaves_nothing_that_looks_finished(cached):
    changed = plan({"incremental.lr": 0.01})
    pruner = Pruner([0.25, 0.5], should_stop=lambda share, score: share == 0.5)
    state = PlanState(pruners={"incremental-1": pruner})
    with pytest.raises(PrunedError):
        Runner().advance(changed, state)
    assert [share for share, _ in pruner.checks] == [0.25, 0.5]
    assert Runner().run(changed).computed[0] == "incremental-1"


def test_checking_a_training_does_not_change_it(cached):
    StageCache().discard(cached["base"])
    state = PlanState(pruners={"base": Pruner([0.5], should_stop=lambda share, score: False)})
    Runner().advance(plan(), state)
    assert state.computed == ["base"]
    assert state.entries["base"].digest == cached["base"].digest


def test_a_diverging_training_fails_and_commits_nothing(cached):
    with pytest.raises(ArithmeticError, match="incremental-1"):
        Runner().run(plan({"incremental.lr": 1e30, "incremental.optimizer": "sgd"}))
    assert len(list(StageCache().root.glob("*/attempt-*"))) == len(cached)


def test_prune_frees_only_what_no_result_needs(cached):
    maintenance.protect_stages("latest", [entry.key for entry in cached.values()])
    extra = Runner().run(plan(FUSED)).entries
    freeable = cache_status(shared=False)["freeable_bytes"]
    with StageCache().lease(extra["evaluate"].key):
        first = prune_cache(shared=False, everything=False)
    second = prune_cache(shared=False, everything=False)
    assert (first["removed"], second["removed"]) == (1, 1)
    assert first["freed_bytes"] + second["freed_bytes"] == freeable > 0
    assert Runner().run(plan()).computed == []


def test_a_run_survives_pruning_between_its_stages(cached):
    pruned = []

    def prune_once(node):
        if not pruned:
            pruned.append(prune_cache(shared=False, everything=True))

    state = Runner(on_computed=prune_once).run(plan({"fuse.top_k": 0.1, "rebalance.lr": 0.02}))
    assert "base" in state.computed
    assert state.entries["base"].digest == cached["base"].digest
