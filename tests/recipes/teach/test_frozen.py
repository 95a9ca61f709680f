"""Tests teaching models with a frozen encoder, whether trained by gradients or fitted by ridge."""

import json

import pytest
import torch
from safetensors.torch import load_file

from surg.data.store.catalog import dataset_names
from surg.rebalance.memory import Cutouts
from surg.rebalance.memory_store import find_stored_file
from surg.registry.versions import BUNDLE_PATH, Registry, fetch_model
from tests.registry.sweeps import OLD_CLASSES, make_labelled_subset
from tests.support import TINY

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("datasets")]

FROZEN = TINY | {"model.frozen": True, "model.decoder": "conv", "data.task": "2-1"}
RIDGE = FROZEN | {"incremental.method": "ridge", "incremental.options.features": 64}
QUICK = {key: value for key, value in TINY.items() if key.startswith(("inc", "blend", "rebal"))}


@pytest.fixture
def datasets(promoted_home):
    if "frozen-old" not in dataset_names():
        make_labelled_subset("frozen-old", OLD_CLASSES)
        make_labelled_subset("frozen-new", ["scissors"])
        make_labelled_subset("frozen-all", [*OLD_CLASSES, "scissors"])


def run(cli, values, *words, status=0):
    settings = [part for key, value in values.items() for part in ("--set", f"{key}={value}")]
    if "--promote" in words:
        words = (*words, "--force")  # models this small may predict only background
    return cli("run", "surgcss", "--preset", "demo", "--json", *settings, *words, status=status)


def memory_of(model):
    registry = Registry()
    return registry.lineage(registry.resolve(model)).memory


def weights_of(model, name):
    with fetch_model(model, BUNDLE_PATH) as bundle:
        return load_file(bundle / f"{name}.safetensors")


def test_a_frozen_model_is_taught(cli):
    parent = FROZEN | {"rebalance.enabled": False, "memory.features": True}
    run(cli, parent, "--data", "frozen-old", "--promote", "frozen")
    teach = ("--from", "frozen", "--data", "frozen-new")
    result = json.loads(run(cli, QUICK, *teach, "--promote", "frozen-taught").out)
    assert {"features", "incremental-1", "fuse"} <= set(result["computed"])
    assert len(weights_of("frozen-taught", "head")["classifier.bias"]) == 4
    torch.testing.assert_close(
        weights_of("frozen-taught", "backbone"), weights_of("frozen", "backbone"), rtol=0, atol=0
    )
    cutouts = Cutouts.from_tensors(
        load_file(find_stored_file(memory_of("frozen-taught")["cutouts"]))
    )
    assert cutouts.class_ids.unique().tolist() == [1, 2, 3]
    assert [len(cells.is_stored) for cells in cutouts.cells] == [len(cutouts.class_ids)] * 2
    assert "such as mib" in run(cli, {"incremental.method": "ridge"}, *teach, status=2).err


def test_the_parent_is_scored_with_its_postprocessing(cli):
    emptied = {"postprocess.enabled": True, "postprocess.min_area": 0.9}
    # Only at a larger size does so weak a model find any instrument.
    plain = RIDGE | {"incremental.options.balance": 1, "data.size": [128, 224]}
    best_ious = []
    for parent, values in {"plain": plain, "emptied": plain | emptied}.items():
        own = json.loads(run(cli, values, "--data", "frozen-old", "--promote", parent).out)
        teach = ("--from", parent, "--data", "frozen-new", "--eval-data", "frozen-old")
        metrics = json.loads(run(cli, {}, *teach).out)["metrics"]
        names = [f"val/iou/{name}" for name in OLD_CLASSES]
        ious = [own["metrics"][name] for name in names]
        assert [metrics[f"{name}_before_teaching"] for name in names] == pytest.approx(ious)
        best_ious.append(max(ious))
    assert best_ious[0] > best_ious[1] == 0


def test_a_ridge_model_has_no_memory_and_teaching_it_equals_one_more_step(cli, promoted_home):
    stored_before = set(promoted_home.glob("memories/*"))
    run(cli, RIDGE, "--data", "frozen-old", "--promote", "ridge-parent")
    run(cli, RIDGE, "--data", "frozen-all", "--promote", "ridge-all")
    assert set(promoted_home.glob("memories/*")) == stored_before

    teach = ("--from", "ridge-parent", "--data", "frozen-new")
    run(cli, {}, *teach, "--promote", "ridge-taught")
    assert memory_of("ridge-parent") == memory_of("ridge-taught") == {}
    for name in ("head", "ridge_sums"):
        torch.testing.assert_close(weights_of("ridge-taught", name), weights_of("ridge-all", name))

    for values, message in [
        ({"incremental.method": "mib"}, "Set incremental.method=ridge"),
        ({"incremental.options.features": 32}, "determines incremental.options.features"),
    ]:
        assert message in " ".join(run(cli, values, *teach, status=2).err.split())
