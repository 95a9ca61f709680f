"""Tests the stages from memory to evaluation, on the toy dataset."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from surg.engine.cache import StageCache
from surg.errors import UserError
from surg.models.build import HEAD_FILE
from surg.models.network import Encoder
from surg.pipeline.loading import build_recipe
from surg.pipeline.runner import Runner
from surg.pipeline.workspace import Workspace
from surg.rebalance.blend import BlendSettings
from surg.rebalance.compose import CHUNK_SIZE
from surg.recipes.parents import cached_feature_predictor, load_parent_head
from surg.recipes.surgcss.presets import PAPER
from surg.training.feature_cache import FeatureCache
from tests.continual.toys import MODEL, SIZE, store_toy, toy_pixels

TOY = {
    **{f"model.{key}": value for key, value in MODEL.model_dump().items()},
    **{f"{stage}.max_updates": 3 for stage in ("base", "incremental", "rebalance")},
    "data.size": SIZE,
    "data.task": "2-1",
    "memory.per_class": 2,
    "inpaint.count": 4,
    "blend.samples": CHUNK_SIZE,
}
REPLAY = {"replay.enabled": True}


@pytest.fixture
def dataset():
    return store_toy("toy", *toy_pixels())


@pytest.fixture
def runner():
    return Runner(workspace=Workspace(torch.device("cpu")))


@pytest.fixture
def plan(dataset):
    return lambda values: build_recipe("surgcss", TOY | values).plan(dataset, "float32")


@pytest.fixture
def backbone_batches(monkeypatch):
    """Return a list that receives the size of each batch that a backbone runs on."""
    sizes = []
    original_forward = Encoder.forward

    def forward(self, images):
        sizes.append(len(images))
        return original_forward(self, images)

    monkeypatch.setattr(Encoder, "forward", forward)
    return sizes


def head_of(state, name="rebalance"):
    return load_file(state.entries[name].path(HEAD_FILE))


@pytest.mark.parametrize("mode", ["random", "class_aware"])
def test_trials_compute_only_what_they_change(runner, plan, backbone_batches, mode):
    def trial(values):
        backbone_batches.clear()
        return runner.run(plan({"blend.mode": mode} | values)).computed

    trial({})
    assert (trial({"fuse.top_k": 0.3}), backbone_batches) == (["fuse", "evaluate"], [])
    assert (trial({"rebalance.alpha": 5}), backbone_batches) == (
        ["rebalance", "fuse", "evaluate"],
        [],
    )
    assert trial({"blend.samples": 2 * CHUNK_SIZE}) == ["blend", "rebalance", "fuse", "evaluate"]
    assert backbone_batches == [CHUNK_SIZE] * (
        2 if mode == "class_aware" else 1
    )  # the added chunk alone


@pytest.mark.parametrize("values", [{"rebalance.calibration": 1}, REPLAY])
def test_spilled_features_give_the_same_head(runner, plan, tmp_path, values):
    stages = plan({"blend.samples": 3 * CHUNK_SIZE} | values)
    expected = runner.run(stages)
    for budget in (0, runner.workspace.features.resident_bytes // 2):
        limited = Runner(StageCache(tmp_path / f"cache-{budget}"), Workspace(torch.device("cpu")))
        limited.cache.root.mkdir(exist_ok=True)
        limited.workspace.features = FeatureCache(budget)
        state = limited.run(stages)
        assert limited.workspace.features.resident_bytes <= budget
        assert state.entries["fuse"].digest == expected.entries["fuse"].digest
        assert state.entries["evaluate"].metrics == expected.entries["evaluate"].metrics


def test_calibration_changes_only_the_biases(runner, plan):
    plain, fitted, real = (
        head_of(runner.run(plan({"rebalance.calibration": strength}))) for strength in (None, 0, 1)
    )
    assert [name for name in plain if not torch.equal(plain[name], real[name])] == [
        "classifier.bias"
    ]
    assert not torch.equal(fitted["classifier.bias"], real["classifier.bias"])


@pytest.mark.parametrize("values", [{"rebalance.calibration": 1}, REPLAY])
def test_the_head_does_not_depend_on_validation_or_test_frames(runner, plan, values):
    images, masks = toy_pixels()
    images[8:], masks[8:] = 255 - images[8:], masks[8:, ::-1]
    other = build_recipe("surgcss", TOY | values).plan(store_toy("other", images, masks), "float32")
    first, second = runner.run(plan(values)), runner.run(other)
    assert "rebalance" in second.computed
    assert first.entries["fuse"].digest == second.entries["fuse"].digest


def test_replay_gets_the_same_bytes_and_updates(runner, plan):
    longer = {"rebalance.max_updates": None, "rebalance.min_updates": 1, "blend.samples": 5}
    longer |= {"blend.per_class": True}
    blended, replayed = (runner.run(plan(longer | values)).entries for values in ({}, REPLAY))

    def tensors(entry):
        return load_file(entry.path(next(iter(entry.outputs))))

    stored = [*tensors(blended["memory"]).values(), *tensors(blended["inpaint"]).values()]
    budget = sum(tensor.nbytes for tensor in stored)
    frames = tensors(replayed["replay"])["pixels"]
    assert 0 <= budget - frames.nbytes < frames[0].nbytes
    for entries in (blended, replayed):
        assert entries["rebalance"].manifest.curves["loss"][-1][0] == 8  # 3 epochs of 4 × 5, by 8


@pytest.mark.parametrize(
    ("values", "labellers"),
    [
        ({"replay.pseudo_labels": "none"}, {}),
        ({}, {"1": "base", "2": "incremental-1"}),
        ({"rebalance.after": "each"}, {"1": "base", "2": "incremental-1", "2-head": "fuse-1"}),
        ({"replay.pseudo_labels": "final"}, dict.fromkeys("012", "incremental-2")),
    ],
)
def test_each_steps_replay_frames_get_the_right_pseudo_labeller(plan, values, labellers):
    parents = next(node.parents for node in plan(REPLAY | values) if node.name == "replay")
    found = {role: name for role, name in parents.items() if role.startswith("labeller-")}
    assert found == {f"labeller-{step}": name for step, name in labellers.items()}


def test_after_each_step_the_next_starts_from_the_fused_head(runner, plan):
    values = {"incremental.lr": 1e-9, "rebalance.lr": 0.1, "rebalance.after": "each"}
    state = runner.run(plan(values))
    learned, fused, following = (
        head_of(state, name)["decode.conv.weight"]
        for name in ("incremental-1", "fuse-1", "incremental-2")
    )
    assert torch.allclose(following, fused, atol=1e-6)
    assert not torch.allclose(following, learned, atol=1e-3)
    assert "val/iou/bipolar" not in state.entries["rebalance-1"].metrics


@pytest.mark.parametrize(
    ("common", "unused"),
    [
        ({"rebalance.alpha": 0}, {"rebalance.margin": 2}),
        ({"rebalance.beta": 0}, {"rebalance.bce": False}),
        ({"blend.number": 0}, {"blend.mode": "class_aware", "rebalance.alpha": 3}),
        (REPLAY, {"blend.shift": None, "blend.number": 3, "rebalance.margin": 2}),
        ({}, {"replay.pseudo_labels": "none"}),
        ({"fuse.mode": "replace"}, {"fuse.lambda": 0.5}),
    ],
)
def test_settings_without_effect_change_no_stage(plan, common, unused):
    assert plan(common) == plan(common | unused)


@pytest.mark.parametrize("no_contrast", [{"rebalance.alpha": 0}, {"blend.number": 0}, REPLAY])
def test_a_recipe_without_a_loss_is_refused(plan, no_contrast):
    with pytest.raises(UserError, match="no loss"):
        plan(no_contrast | {"rebalance.beta": 0, "rebalance.dice": 0})


def test_a_class_without_a_cutout_is_refused_before_any_training(runner, plan, backbone_batches):
    with pytest.raises(UserError, match="no usable cut-out"):
        runner.run(plan({"memory.min_area": 1}))
    assert not backbone_batches


def test_cached_features_are_those_of_the_rows_asked_for(runner, plan):
    entries = runner.run(plan({"rebalance.enabled": False})).entries
    parents = {"data": entries["data"], "model": entries["incremental-2"]}
    job = SimpleNamespace(parents=parents, workspace=runner.workspace)
    predict = cached_feature_predictor(job, load_parent_head(job, "model"))
    with torch.no_grad():
        predict(np.array([0, 1]))
        torch.testing.assert_close(predict(np.array([0, 2]))[1:], predict(np.array([2])))


def test_the_paper_preset_has_none_of_our_additions():
    recipe = build_recipe("surgcss", PAPER)
    assert recipe.blend == BlendSettings(samples=1000)
    assert recipe.blend.mode == "class_aware"
    assert (recipe.base.warp, recipe.incremental.warp, recipe.memory.choice) == (0, 0, "random")
    added = recipe.rebalance.model_dump(include={"dice", "coarse_loss", "calibration"})
    assert not any(added.values())
