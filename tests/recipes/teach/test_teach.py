"""Tests teaching a promoted model new instruments, from `--from` to promotion."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from surg.data.phantom import CLASSES
from surg.data.store.catalog import open_dataset
from surg.engine.dotted_keys import flatten
from surg.engine.yaml_files import read_yaml
from surg.errors import UserError
from surg.inference.bundle import open_bundle
from surg.pipeline.loading import build_recipe
from surg.progress import ignore_progress
from surg.rebalance.memory_store import find_stored_file
from surg.registry.teaching import prepare_teaching
from surg.registry.versions import BUNDLE_PATH, Registry, fetch_model
from surg.search.space import Space
from surg.search.space_loading import define_sweep
from surg.search.trial_promotion import promote_sweep
from tests.registry.sweeps import (
    FUSIONS,
    OLD_CLASSES,
    QUICK_TEACHING,
    QUICK_TEACHING_OPTIONS,
    frames_of,
    make_labelled_subset,
    promote_parent,
    run_sweep_in_process,
    run_trials,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("promoted_home")]


@pytest.fixture
def parent(promoted_home):
    return promote_parent()


def lineage_of(model):
    registry = Registry()
    return registry.lineage(registry.resolve(model))


def test_a_model_is_taught_and_taught_again(cli, parent, without_cache, promoted_home):
    data, values = prepare_teaching(parent, "scissors", "held-out", ignore_progress)
    record = run_sweep_in_process("taught", data=data, values=values | QUICK_TEACHING)
    assert record.trials()[1].outcome.computed == ["fuse", "evaluate"]
    metrics = record.best().outcome.metrics
    before = lineage_of(parent).metrics
    for name in OLD_CLASSES:  # the same frames, under other ids and in other spellings
        assert metrics[f"val/iou/{name}_before_teaching"] == pytest.approx(
            before[f"val/iou/{name}"], abs=0.01
        )
    old_ious = [f"val/iou/{name}" for name in OLD_CLASSES]
    ratios = [100 * metrics[name] / before[name] for name in old_ious if before[name]]
    assert metrics["val/retention"] == pytest.approx(min(ratios), abs=0.5)
    assert "taught from trial 0 of the sweep 'parent'" in cli("promote", "taught").out

    make_labelled_subset("bipolar", ["bipolar", "clipper"])
    data, values = prepare_teaching("taught", "bipolar", None, ignore_progress)
    run_sweep_in_process("again", [{}], data=data, values=values | QUICK_TEACHING)
    assert any("agreement" in remark for remark in promote_sweep("again").remarks)
    with fetch_model("again") as folder:
        segmenter = open_bundle(folder / BUNDLE_PATH)
        assert len(list(folder.rglob("*.safetensors"))) == 2  # the weights, and no memory
    assert [segmenter.classes[n] for n in segmenter.class_ids] == CLASSES[:6]
    cutouts = load_file(find_stored_file(lineage_of("again").memory["cutouts"]))
    assert set(cutouts["class_ids"].tolist()) == {1, 2, 3, 4, 5}
    assert not list((promoted_home / "mlflow").rglob("cutouts.safetensors"))


def test_old_instruments_in_new_frames_are_not_background(parent):
    joined = open_dataset(prepare_teaching(parent, "scissors", "held-out", ignore_progress)[0])
    assert joined.unlabelled == {
        "scissors: phantom": OLD_CLASSES,
        "held-out: phantom": ["scissors"],
    }

    joined = open_dataset(prepare_teaching(parent, "scissors", None, ignore_progress)[0])
    with fetch_model(parent, BUNDLE_PATH) as bundle:
        predicted = np.array(open_bundle(bundle).segment(frames_of(joined, "val")))
    rows = np.flatnonzero(np.array(joined.splits()) == "val").tolist()
    tiny = open_dataset("tiny")
    masks = np.stack([joined.mask(row) for row in rows])
    truth = np.stack([tiny.mask(row) for row in rows])
    expected = np.where(truth == 3, 3, predicted)  # class 3 is the scissors
    assert predicted.any()
    assert (masks == expected).mean() > 0.9999
    assert not joined.class_pixels()[np.array(joined.splits()) == "train", 1:3].any()


def test_a_sweep_stored_by_release_0_1_0_continues(parent):
    data, values = prepare_teaching(parent, "scissors", "held-out", ignore_progress)
    definition = define_sweep(Space(configurations=FUSIONS), data, "demo", values | QUICK_TEACHING)
    released_values = flatten(read_yaml(Path(__file__).with_name("released_recipe.yaml")))
    del released_values["pipeline"]
    stored = definition.model_copy(update={"values": released_values | definition.values})
    assert "base.lr" in stored.values and "base.lr" not in definition.values

    run_trials("released", stored, FUSIONS[:1])
    record = run_trials("released", definition, FUSIONS[1:2])
    assert record.trials()[1].outcome.computed == ["fuse", "evaluate"]

    changed = definition.model_copy(update={"values": definition.values | {"seed": 1}})
    assert changed.conflicts_with(stored) == ["seed: was 0, now 1"]


def test_run_and_sweep_accept_a_parent_model(cli, parent):
    teach = ("--from", parent, "--data", "scissors", *QUICK_TEACHING_OPTIONS)
    output = cli("run", "surgcss", *teach, "--diagnose", "--json")
    assert "agreement with the parent" in output.err
    metrics = json.loads(output.out)["metrics"]
    assert metrics["val/iou/grasper_before_teaching"] > 0 and "val/miou_new" in metrics
    assert (
        "incremental-1" in cli("sweep", "dwf", *teach, "--eval-data", "held-out", "--dry-run").out
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("surgcss --data scissors --eval-data held-out", "Add --from"),
        ("surgcss --from main --data scissors", "no instrument that is new"),
        ("surgcss --from parent --data scissors --eval-data scissors", "would not show"),
        ("surgcss --from parent --data scissors --set data.size=[64,64]", "determines data.size"),
        ("surgcss --from parent --data scissors --set base.lr=1", "determines base"),
        ("surgcss --from parent --data scissors --set incremental.method=ewc", "such as mib"),
        ("surgcss --from parent --data scissors --set incremental.method=offline", "such as mib"),
        ("rosis --from parent --data scissors", "needs a SurgCSS recipe"),
        ("surgcss --from text --data scissors", "class-incremental"),
        ("teach --data scissors", "--from"),
    ],
)
def test_mistakes_get_one_message(cli, parent, text_model, words, message):
    assert message in cli("run", *words.split(), status=2).err


def test_data_that_would_mislead_is_refused(parent):
    make_labelled_subset(
        "leaky", ["scissors"], move={"train": "val", "val": "train", "test": "test"}.get
    )
    with pytest.raises(UserError, match="would also score the model"):
        prepare_teaching(parent, "leaky", "held-out", ignore_progress)
    make_labelled_subset("unscored", ["scissors"], ["train"])
    with pytest.raises(UserError, match="No validation frame labels scissors"):
        prepare_teaching(parent, "unscored", "held-out", ignore_progress)


def test_a_damaged_lineage_is_named(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    (copy / "lineage.json").write_text('{"format": 1')
    with pytest.raises(UserError, match=r"lineage\.json is missing or damaged"):
        prepare_teaching(str(copy), "tiny", None, ignore_progress)


def test_a_lost_memory_is_named(parent):
    path = find_stored_file(lineage_of(parent).memory["cutouts"])
    content = path.read_bytes()
    path.write_bytes(content[:-1])
    try:
        with pytest.raises(UserError, match="copy the folder 'memories'"):
            prepare_teaching(parent, "scissors", None, ignore_progress)
    finally:
        path.write_bytes(content)
    with pytest.raises(UserError, match=r"parent\.cutouts"):
        build_recipe("teach", {"parent.cutouts": "../elsewhere"})
