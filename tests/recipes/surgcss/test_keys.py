"""Tests that a change to a setting invalidates exactly the stages that depend on it."""

import shutil
from types import SimpleNamespace

import pytest
import torch

from surg.errors import UserError
from surg.models.weights import save_weights
from surg.pipeline.loading import build_recipe, recipe_values
from tests.support import make_tiny

COMMON_VALUES = {"model.weights": "random", "data.task": "4-1", "blend.mode": "class_aware"}
INCREMENTAL = {"incremental-1", "incremental-2"}
REBALANCING = {"blend", "rebalance", "fuse", "evaluate"}
MODEL_STAGES = {"base", *INCREMENTAL, *REBALANCING}
ALL_STAGES = {"data", "memory", "inpaint", *MODEL_STAGES}
LDM, DDPM = {"inpaint.source": "ldm"}, {"inpaint.source": "ddpm"}
SCORED = {"inpaint.score.enabled": True}

# Written from the diagram in docs/architecture.md, not from the planner.
# The longest matching prefix counts.
# Key → what else must be set for it to matter, and the stages that it must then invalidate.
EXPECTED = {
    "seed": ({}, ALL_STAGES - {"data"}),
    "precision": ({}, MODEL_STAGES),
    "workers": ({}, MODEL_STAGES),
    "cv_fold": ({}, ALL_STAGES - {"data"}),
    "data.size": ({}, ALL_STAGES),
    "data.task": ({}, ALL_STAGES - {"data"}),
    "data.class_order": ({}, ALL_STAGES - {"data"}),
    "model.": ({}, MODEL_STAGES),
    "model.frozen": ({}, {"memory", *MODEL_STAGES}),  # cut-outs can then have features
    "base.": ({}, MODEL_STAGES),
    "incremental.": ({}, INCREMENTAL | REBALANCING),
    "memory.": ({}, {"memory", *REBALANCING}),
    "inpaint.": ({}, {"inpaint", *REBALANCING}),
    "inpaint.ldm.": (LDM, {"inpaint", *REBALANCING}),
    "inpaint.ddpm.": (DDPM, {"inpaint", *REBALANCING}),
    "inpaint.score.": (SCORED, set()),
    "replay.": ({"replay.enabled": True}, REBALANCING),
    "blend.": ({}, REBALANCING),
    "rebalance.": ({}, REBALANCING - {"blend"}),
    "rebalance.enabled": ({}, {"evaluate"}),
    "rebalance.after": ({}, {"incremental-2", *REBALANCING}),
    "fuse.": ({}, {"fuse", "evaluate"}),
    "postprocess.": ({"postprocess.enabled": True}, {"evaluate"}),
}
OTHER_VALUES = {
    "precision": "bfloat16",
    "cv_fold": [0, 2],
    "data.size": [64, 64],
    "data.task": "2-2",
    "data.class_order": ["irrigator", "clipper", "bipolar", "scissors", "hook", "grasper"],
    "model.backbone": "resnet34",
    "model.decoder": "conv",
    "base.loss": "dice",
    "incremental.loss": "cross_entropy+focal",
    "incremental.method": "plop",
    "inpaint.source": "crop",
    "fuse.mode": "literal",
}
# They need files or folds: see the tests below, tests/rebalance/backgrounds and tests/data.
TESTED_ELSEWHERE = {"model.weights", "data.fold", "inpaint.ldm.pretrained", "inpaint.ldm.prompt"}
TESTED_ELSEWHERE |= {"inpaint.score.network", "inpaint.score.weights", "parent.model"}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SURG_HOME", str(tmp_path_factory.mktemp("keys")))
        yield make_tiny()


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """Return settings that replace the downloaded network that scores backgrounds."""
    path = tmp_path_factory.mktemp("network") / "weights.safetensors"
    save_weights(path, {"w": torch.ones(1)})
    return {"inpaint.score.weights": str(path)}


def keys(dataset, values):
    """Return each node's key, with a parent's key in place of the digest of its output."""
    recipe = build_recipe("surgcss", COMMON_VALUES | values)
    found = {}
    for node in recipe.full_plan(dataset, recipe.resolve_precision("float32"), diagnose=False):
        parents = {role: SimpleNamespace(digest=found[n]) for role, n in node.parents.items()}
        found[node.name] = node.key(parents)
    return found


def other_value(key, value):
    """Return a valid value for the key that differs from `value`."""
    if key in OTHER_VALUES:
        return OTHER_VALUES[key]
    if isinstance(value, bool):
        return not value
    if isinstance(value, list):
        return value[:-1]
    if isinstance(value, str):  # the message for a wrong choice lists the right ones
        with pytest.raises(UserError) as refusal:
            build_recipe("surgcss", {key: "?"})
        return next(word for word in str(refusal.value).split("'")[1::2] if word != value)
    for candidate in [value * 2, value / 2] if value else [1, 0.1]:
        try:
            build_recipe("surgcss", {key: candidate})
            return candidate
        except UserError:
            continue
    raise AssertionError(f"Add another value of {key} to OTHER_VALUES")


@pytest.mark.parametrize(
    "key", sorted(recipe_values(build_recipe("surgcss", {})).keys() - TESTED_ELSEWHERE)
)
def test_each_field_invalidates_exactly_its_stages(dataset, network, key):
    longest_prefix = max((prefix for prefix in EXPECTED if key.startswith(prefix)), key=len)
    context, stages = EXPECTED[longest_prefix]
    value = recipe_values(build_recipe("surgcss", COMMON_VALUES | context))[key]
    change = {key: other_value(key, value)}
    before = keys(dataset, network | context)
    after = keys(dataset, network | context | change)
    assert before != after
    assert {name for name in ALL_STAGES & after.keys() if after[name] != before[name]} == stages
    if context and not change.keys() & context.keys():
        assert keys(dataset, change) == keys(dataset, {}), "an unused setting changed a key"


def test_data_counts_by_content_and_not_by_name(dataset):
    assert keys(make_tiny("copy"), {}) == keys(dataset, {})
    assert not set(keys(make_tiny("other", seed=1), {}).values()) & set(keys(dataset, {}).values())


def test_weights_count_by_content_and_not_by_path(dataset, tmp_path):
    first, moved, other = (tmp_path / f"{name}.safetensors" for name in "abc")
    save_weights(first, {"w": torch.ones(1)})
    save_weights(other, {"w": torch.zeros(1)})
    shutil.copy(first, moved)
    found = [keys(dataset, {"model.weights": str(path)}) for path in (first, moved, other)]
    assert found[0] == found[1]
    assert {name for name in found[0] if found[0][name] != found[2][name]} == MODEL_STAGES


def test_equal_fusions_share_a_stage(dataset):
    replace = {"fuse.mode": "replace"}
    assert keys(dataset, replace) == keys(dataset, replace | {"fuse.lambda": 0.3})
    assert keys(dataset, replace) == keys(dataset, {"fuse.lambda": 1})


def test_random_blending_does_not_depend_on_the_model(dataset):
    random = {"blend.mode": "random"}
    assert keys(dataset, random)["blend"] == keys(dataset, random | {"base.lr": 1})["blend"]
