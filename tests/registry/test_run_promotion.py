"""`surg run --promote`, and what can be done with the models of `segment`."""

import json
import shutil
import sys

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from torch.nn.modules.module import register_module_forward_pre_hook

import surg
from surg.data.store.catalog import open_dataset
from surg.engine.cache import StageCache
from surg.errors import UserError
from surg.registry.versions import BUNDLE_PATH, Registry
from tests.continual.toys import toy_pixels
from tests.recipes.segment.toy_runs import FROZEN, toy_dataset
from tests.registry.serving import served
from tests.registry.sweeps import ROSIS, run_sweep_in_process, write_video
from tests.support import TINY, command

pytestmark = pytest.mark.slow

LEARNED = {"train.max_updates": 30, "train.lr": 0.03}
POSTPROCESS = {"postprocess.vote": True, "postprocess.min_area": 0.02, "postprocess.threshold": 0.3}
SEGMENT = FROZEN | LEARNED | POSTPROCESS | {"model.backbone": "test_vit"}
SURGCSS = TINY | {"data.task": "3-1", "base.max_updates": 4, "rebalance.max_updates": 2}
# A model's name → its recipe, its settings, and the objective of the same run as a sweep.
RUNS = {
    "frozen": ("segment", SEGMENT, "val/miou"),
    "trained": ("segment", FROZEN | LEARNED | {"model.frozen": False}, "val/miou"),
    "surgcss": ("surgcss", SURGCSS | {"precision": "float32"}, "val/miou"),
    "rosis": ("rosis", ROSIS | {"train.max_updates": 1}, "val/isi_iou"),
}
SEGMENT_WITHOUT_SURG = """
import sys, numpy as np, torch
sys.modules["surg"] = None
sys.path.insert(0, sys.argv[1])
from pathlib import Path
from loader import load_segmenter
np.save("labels.npy", load_segmenter(Path(sys.argv[1])).segment(np.load("images.npy")))
"""


@pytest.fixture(scope="module")
def module_home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SURG_HOME", str(folder))
        toy_dataset()
    return folder


@pytest.fixture(autouse=True)
def home(module_home, monkeypatch):
    """One home for all tests, since a new MLflow store takes seconds."""
    monkeypatch.setenv("SURG_HOME", str(module_home))


def run_and_promote(name, model=None, changes=None, **options):
    recipe, values, _objective = RUNS[name]
    values = values | (changes or {})
    return surg.run(recipe, data="toy", preset="demo", set=values, promote=model or name, **options)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_is_promoted_as_a_trial_is(name):
    recipe, values, objective = RUNS[name]
    run = run_and_promote(name)
    sweep = f"{name}-sweep"
    run_sweep_in_process(sweep, [{}], data="toy", recipe=recipe, values=values, objective=objective)
    if name == "frozen":  # its encoder and post-processing must then come from MLflow
        shutil.rmtree(StageCache().root)
    assert run.promoted.metrics == surg.promote(sweep).metrics
    assert run.promoted.metrics[objective] == run.metrics[objective]
    for metric in ("miou", "isi_iou", "dice", "nsd"):
        assert f"native/test/{metric}" in run.promoted.metrics


def test_the_command_reports_lists_and_describes_the_model(cli):
    options = [f"--set={key}={json.dumps(value)}" for key, value in SEGMENT.items()]
    words = ["run", "segment", "--data", "toy", "--preset", "demo", *options, "--promote", "shown"]
    result = json.loads(cli(*words, "--json").out)
    assert (result["promoted"]["uri"], result["promoted"]["version"]) == (
        "models:/shown@champion",
        1,
    )
    assert "version 1, registered earlier" in cli(*words).out

    (version,) = json.loads(cli("models", "list", "shown", "--json").out)["versions"]
    assert (version["sweep"], version["trial"]) == (None, None)
    assert version["val"] == result["metrics"]["val/miou"]
    card = cli("models", "show", "shown").out
    for fact in ("# segment on toy", "hook needs a confidence of 0.3", "under 2% of", "| nsd |"):
        assert fact in card
    assert "None" not in card


def test_a_worse_run_replaces_the_champion_only_by_force():
    run_and_promote("frozen", "guarded")
    worse = {"train.max_updates": 1}
    with pytest.raises(UserError, match=r"This run does not replace version 1 .* it is worse"):
        run_and_promote("frozen", "guarded", worse)
    assert len(Registry().versions("guarded")) == 1
    forced = run_and_promote("frozen", "guarded", worse, force=True)
    assert (forced.computed, forced.promoted.version, forced.promoted.replaced) == ([], 2, 1)


def test_damaged_weights_of_a_cached_run_are_trained_again():
    expected = run_and_promote("trained").promoted.metrics
    for path in StageCache().root.rglob("head.safetensors"):
        path.write_bytes(b"damaged")
    assert run_and_promote("trained", "repaired").promoted.metrics == expected


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("a/b", {}, "cannot name a model"),
        ("m", {"alias": "latest"}, "alias"),
        ("m", {"changes": {"evaluate.split": "test"}}, r"evaluate\.split=val"),
    ],
)
def test_a_promotion_that_cannot_work_is_refused_before_training(
    model, options, message, monkeypatch
):
    monkeypatch.setattr("surg.single_run.Runner", lambda *_, **__: pytest.fail("it has started"))
    with pytest.raises(UserError, match=message):
        run_and_promote("rosis", model, **options)


@pytest.fixture
def frozen_model(cli, tmp_path):
    cli("models", "save", run_and_promote("frozen").promoted.uri, "--out", tmp_path / "saved")
    return tmp_path / "saved"


def test_the_model_loads_without_surg(frozen_model, tmp_path):
    images, _masks = toy_pixels()
    np.save(tmp_path / "images.npy", images)
    command(sys.executable, "-c", SEGMENT_WITHOUT_SURG, frozen_model / BUNDLE_PATH, cwd=tmp_path)
    labels = np.load(tmp_path / "labels.npy")
    assert labels.any() and np.array_equal(labels, surg.load_model(frozen_model).segment(images))


def test_mlflow_serves_the_model(frozen_model, tmp_path):
    images, _masks = toy_pixels()
    with served("models:/frozen@champion", tmp_path) as predict:
        labels = predict({"inputs": images.tolist()})
    assert labels.any() and np.array_equal(labels, surg.load_model(frozen_model).segment(images))


def test_promotion_encodes_each_scored_frame_once():
    # A new name packages the model, which trains it again if another test has damaged its weights.
    run_and_promote("frozen", "repaired-first")
    encoded = []

    def count(module, inputs):
        # By name, since a packaged model has its own copy of the class. A blank frame is a probe.
        if type(module).__name__ == "SegmentationModel" and inputs[0].any():
            encoded.extend(inputs[0])

    with register_module_forward_pre_hook(count):
        run_and_promote("frozen", "counted")
    assert len(encoded) == sum(split != "train" for split in open_dataset("toy").splits())


def test_the_model_predicts_on_video(cli, frozen_model, tmp_path):
    dataset = open_dataset("toy")
    large = np.asarray(dataset.image(0).resize((144, 96)))
    video = write_video(tmp_path / "case.mp4", [large] * 3)
    cli("predict", frozen_model, video, "--out", tmp_path / "out")
    labels = np.asarray(Image.open(tmp_path / "out/labels/case/000002.png"))
    (expected,) = surg.load_model(frozen_model).segment([large])
    assert expected.any() and (labels == expected).mean() > 0.95


def test_the_export_includes_the_postprocessing(cli, frozen_model, tmp_path):
    cli("export", frozen_model, "--out", tmp_path / "model.onnx")
    images, _masks = toy_pixels()
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    labels, logits = session.run(None, {"images": images})
    segmenter = surg.load_model(frozen_model, "cpu")
    assert (labels == segmenter.segment(images)).mean() > 0.999
    assert np.isclose(logits, segmenter.coarse_logits(images), atol=0.05).mean() > 0.999
    assert json.loads(session.get_modelmeta().custom_metadata_map["postprocess"])["vote"]
    segmenter.postprocess = lambda logits: logits
    assert (labels == segmenter.segment(images)).mean() < 0.99
