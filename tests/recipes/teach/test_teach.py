import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file

from surg.data.phantom import CLASSES
from surg.data.store.catalog import open_dataset
from surg.errors import UserError
from surg.inference.bundle import open_bundle
from surg.pipeline.loading import build_recipe
from surg.progress import ignore_progress
from surg.recipes.teach.memory_store import find_file
from surg.registry.teaching import prepare_teaching
from surg.registry.versions import BUNDLE_PATH, Registry, fetched_model
from surg.search.winner import promote_sweep
from tests.registry.sweeps import (
    OLD,
    SHORT,
    SHORT_OPTIONS,
    fill_sweep,
    frames_of,
    labelling,
    promote_parent,
)

pytestmark = pytest.mark.usefixtures("promoted_home")


@pytest.fixture
def parent(promoted_home):
    return promote_parent()


def lineage_of(model):
    registry = Registry()
    return registry.lineage(registry.resolve(model))


def test_a_model_is_taught_and_taught_again(cli, parent, promoted_home, tmp_path):
    (promoted_home / "cache").rename(aside := promoted_home / "cache-aside")
    try:
        data, values = prepare_teaching(parent, "scissors", "held-out", ignore_progress)
        record = fill_sweep("taught", data=data, values=values | SHORT)
    finally:
        shutil.copytree(aside, promoted_home / "cache", dirs_exist_ok=True)
        shutil.rmtree(aside)
    assert record.trials()[1].outcome.computed == ["fuse", "evaluate"]
    metrics, before = record.best().outcome.metrics, lineage_of(parent).metrics
    for name in OLD:  # the same frames, under other ids and in other spellings
        assert metrics[f"val/iou/{name}_before_teaching"] == pytest.approx(
            before[f"val/iou/{name}"], abs=0.01
        )
    kept = [
        100 * metrics[f"val/iou/{n}"] / before[f"val/iou/{n}"]
        for n in OLD
        if before[f"val/iou/{n}"]
    ]
    assert metrics["val/retention"] == pytest.approx(min(kept), abs=0.5)
    assert "taught from trial 0 of the sweep 'parent'" in cli("promote", "taught").out

    labelling("bipolar", ["bipolar", "clipper"])
    data, values = prepare_teaching("taught", "bipolar", None, ignore_progress)
    fill_sweep("again", [{}], data=data, values=values | SHORT)
    assert any("agreement" in remark for remark in promote_sweep("again").remarks)
    with fetched_model("again") as folder:
        segmenter = open_bundle(folder / BUNDLE_PATH)
        assert len(list(folder.rglob("*.safetensors"))) == 2  # the weights, and no memory
    assert [segmenter.classes[n] for n in segmenter.class_ids] == CLASSES[:6]
    cutouts = load_file(find_file(lineage_of("again").memory["cutouts"]))
    assert set(cutouts["class_ids"].tolist()) == {1, 2, 3, 4, 5}
    assert not list((promoted_home / "mlflow").rglob("cutouts.safetensors"))


def test_old_instruments_in_new_frames_are_not_background(parent):
    joined = open_dataset(prepare_teaching(parent, "scissors", "held-out", ignore_progress)[0])
    assert joined.unlabelled == {"scissors: phantom": OLD, "held-out: phantom": ["scissors"]}

    joined = open_dataset(prepare_teaching(parent, "scissors", None, ignore_progress)[0])
    with fetched_model(parent, BUNDLE_PATH) as bundle:
        guesses = np.array(open_bundle(bundle).segment(frames_of(joined, "val")))
    rows = np.flatnonzero(np.array(joined.splits()) == "val").tolist()
    masks, truth = (np.stack([d.mask(row) for row in rows]) for d in (joined, open_dataset("tiny")))
    assert guesses.any() and (masks == np.where(truth == 3, 3, guesses)).mean() > 0.9999
    assert not joined.class_pixels()[np.array(joined.splits()) == "train", 1:3].any()


def test_the_commands_teach(cli, parent):
    teach = ("--from", parent, "--data", "scissors", *SHORT_OPTIONS)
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
        ("surgcss --from parent --data scissors --set data.size=[64,64]", "settles data.size"),
        ("surgcss --from parent --data scissors --set base.lr=1", "settles base"),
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
    labelling("leaky", ["scissors"], move={"train": "val", "val": "train", "test": "test"}.get)
    with pytest.raises(UserError, match="would also judge the model"):
        prepare_teaching(parent, "leaky", "held-out", ignore_progress)
    labelling("unscored", ["scissors"], ["train"])
    with pytest.raises(UserError, match="No validation frame labels scissors"):
        prepare_teaching(parent, "unscored", "held-out", ignore_progress)


def test_a_damaged_lineage_is_named(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    (copy / "lineage.json").write_text('{"format": 1')
    with pytest.raises(UserError, match=r"lineage\.json is missing or damaged"):
        prepare_teaching(str(copy), "tiny", None, ignore_progress)


def test_a_lost_memory_is_named(parent):
    path = find_file(lineage_of(parent).memory["cutouts"])
    content = path.read_bytes()
    path.write_bytes(content[:-1])
    try:
        with pytest.raises(UserError, match="copy the folder 'memories'"):
            prepare_teaching(parent, "scissors", None, ignore_progress)
    finally:
        path.write_bytes(content)
    with pytest.raises(UserError, match=r"parent\.cutouts"):
        build_recipe("teach", {"parent.cutouts": "../elsewhere"})
