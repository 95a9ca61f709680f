"""Tests that SurgCSS works with frozen and trained encoders, and with the light decoders."""

import numpy as np
import pytest

from surg.errors import UserError
from surg.models.network import Encoder
from surg.pipeline.runner import Runner
from tests.continual.toys import TRAINED_METHODS, run_toy, store_toy, toy_pixels, toy_recipe

FROZEN = {"model.backbone": "test_vit", "model.frozen": True, "model.decoder": "conv"}
MODELS = {
    "frozen-conv": FROZEN,
    "frozen-linear": {"model.frozen": True, "model.decoder": "linear"},
    "trained-conv": {"model.backbone": "test_convnext", "model.decoder": "conv"},
    "trained-linear": {"model.backbone": "test_vit", "model.decoder": "linear"},
}
METHODS = [
    *({"incremental.method": name} for name in TRAINED_METHODS if name != "rcil"),
    {"incremental.method": "ewf", "incremental.options.loss": "plop"},
    {"incremental.method": "nest", "incremental.options.loss": "plop"},
]
REBALANCING = {
    "rebalance.enabled": True,
    "blend.samples": 4,
    "inpaint.count": 4,
    "inpaint.source": "crop",
    "memory.per_class": 2,
}


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    """One home for all tests, so that they share stages."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SURG_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="module")
def dataset(home):
    return store_toy("toy", *toy_pixels())


@pytest.fixture
def encoded(dataset, monkeypatch):
    """Return a list that gets the size of each batch that a frozen encoder runs on from now on."""
    for model in ("frozen-conv", "frozen-linear"):
        Runner().run(toy_recipe(MODELS[model]).plan(dataset, "float32")[:2])
    batch_sizes = []
    encode = Encoder.encode

    def count_and_encode(encoder, images):
        if encoder.spec.frozen and not images.is_meta:
            batch_sizes.append(len(images))
        return encode(encoder, images)

    monkeypatch.setattr(Encoder, "encode", count_and_encode)
    return batch_sizes


def assert_trained(entry):
    losses = [loss for _update, loss in entry.manifest.curves["loss"]]
    assert np.isfinite(losses).all() and losses[0] != losses[-1]


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_every_method_trains_and_none_runs_a_frozen_encoder(dataset, encoded, model):
    for method in METHODS:
        entries = run_toy(MODELS[model] | {"data.task": "3-1"} | method, dataset).entries
        assert_trained(entries.get("incremental-1", entries["base"]))
        assert encoded == [], method


def test_a_frozen_encoder_runs_only_on_the_frames_that_a_method_changes(dataset, encoded):
    replay = {"incremental.method": "cat_sd", "incremental.options.replay": 1}
    run_toy(FROZEN | replay, dataset)
    assert set(encoded) == {1}  # of a batch's two frames


@pytest.mark.parametrize("model", MODELS)
def test_rcil_is_refused(dataset, model):
    with pytest.raises(UserError, match=r"Set model\.frozen=false and model\.decoder=deeplab"):
        run_toy(MODELS[model] | {"incremental.method": "rcil"}, dataset)


@pytest.mark.parametrize("model", MODELS)
def test_blending_and_replay_rebalance_any_model(dataset, model):
    values = MODELS[model] | REBALANCING | {"data.task": "3-1"}
    published = {"blend.mode": "class_aware", "rebalance.coarse_loss": False}
    for variant in ({}, published | {"rebalance.calibration": 1.0}, {"replay.enabled": True}):
        entries = run_toy(values | variant, dataset).entries
        assert_trained(entries["rebalance"])
        curves = entries["rebalance"].manifest.curves
        assert ("loss/contrastive" in curves) != ("replay" in entries)
        heads = {entries[name].outputs["head.safetensors"] for name in ("rebalance", "fuse")}
        assert len(heads) == 2


@pytest.mark.parametrize("model", ["frozen-conv", "frozen-linear"])
def test_with_stored_cells_the_encoder_runs_only_on_the_backgrounds(dataset, encoded, model):
    pasting = {"memory.features": True, "blend.mode": "class_aware", "blend.samples": 40}
    values = MODELS[model] | REBALANCING | pasting | {"rebalance.ignore_leftovers": True}
    assert_trained(run_toy(values, dataset).entries["rebalance"])
    assert sum(encoded) == REBALANCING["inpaint.count"]


def test_a_trained_encoder_stores_no_cells(dataset):
    values = MODELS["trained-conv"] | REBALANCING | {"data.task": "3-1"}
    plain, asked = (
        run_toy(values | {"memory.features": asks}, dataset).entries for asks in (False, True)
    )
    assert asked["memory"].outputs == plain["memory"].outputs


def test_replay_labels_its_frames_from_stored_features(dataset, encoded):
    values = FROZEN | REBALANCING | {"replay.enabled": True, "rebalance.after": "each", "seed": 1}
    plan = toy_recipe(values).plan(dataset, "float32")
    names = [node.name for node in plan]
    assert "replay-1" in Runner().run(plan[: names.index("replay-1") + 1]).computed
    assert encoded == []
    assert_trained(Runner().run(plan).entries["rebalance"])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mib", "ridge"])
def test_a_frozen_model_is_diagnosed(dataset, method):
    values = MODELS["frozen-linear"] | REBALANCING | {"incremental.method": method}
    recipe = toy_recipe(values | {"data.task": "3-1"})
    plan = recipe.full_plan(dataset, "float32", diagnose=True)
    metrics = recipe.metrics(Runner().run(plan).entries)
    assert "val/forgetting/grasper" in metrics
    assert set(recipe.metric_names(dataset)) <= set(metrics)


def test_ridge_needs_only_its_name_and_never_loads_the_encoder(dataset, encoded, monkeypatch):
    monkeypatch.setattr("surg.recipes.features.load_encoder", lambda *_: pytest.fail("loaded"))
    values = FROZEN | REBALANCING | {"incremental.method": "ridge"}
    recipe = toy_recipe(values | {"incremental.options.features": 64, "postprocess.enabled": True})
    state = Runner().run(recipe.plan(dataset, "float32"))
    assert state.computed == ["base", "incremental-1", "incremental-2", "postprocess", "evaluate"]
    assert encoded == []
    assert state.entries["evaluate"].metrics["val/miou"] > 20


def test_ridge_refuses_a_trained_encoder(dataset):
    with pytest.raises(UserError, match=r"Set model\.frozen=true"):
        run_toy({"incremental.method": "ridge"}, dataset)
