"""Tests of the whole recipe: stage reuse, metrics, and packaged models."""

import ast
import inspect
from importlib.util import resolve_name

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from benchmarks.rosis_compare import text_metrics
from surg.data.store.frames import Frames, decode_dataset
from surg.errors import UserError
from surg.inference.loader import load_segmenter
from surg.metrics.counts import COUNTS_FILE
from surg.metrics.frame_iou import frame_metrics
from surg.pipeline.runner import Runner
from surg.rosis.model.predictor import PromptPredictor
from surg.rosis.packaging import inference_modules
from surg.rosis.scoring import load_annotations, score_predictions
from tests.rosis.bars import make_bars, recipe_with

PREDICT_STAGES = ["predict-name", "predict-description", "predict-location"]
LONG_TRAINING = {"train.lr": 2e-3, "train.text_lr_scale": 0.3, "train.max_updates": 250}
LONG_TRAINING |= {"train.batch_size": 6}


def test_inference_settings_reuse_the_model_and_its_outputs(run, monkeypatch, tmp_path):
    assert run().computed == ["data", "train", *PREDICT_STAGES, "combine", "evaluate"]
    # The odd tool has no description, so its description prompt is its name prompt.
    assert run({"predict.name": "A {name}"}).computed[:2] == PREDICT_STAGES[:2]
    (file := tmp_path / "mine.yaml").write_text("classes: {hook: Green}")
    assert run({"predict.file": str(file)}).reused[:4] == ["data", "train", *PREDICT_STAGES[::2]]
    assert "train" in run({"prompts.file": str(file)}).computed
    assert run({"prompts.file": str(file.rename(tmp_path / "moved.yaml"))}).computed == []

    monkeypatch.setattr(PromptPredictor, "predict_pairs", lambda *_: pytest.fail("a network ran"))
    for change in (
        {"combine.threshold": 0.1},
        {"combine.location_threshold": 0.9},
        {"combine.mask_threshold": 0.3},
        {"combine.refine": False},
        {"combine.kinds": ["description"]},
    ):
        result = run(change)
        assert result.computed in (["combine"], ["combine", "evaluate"])
        assert result.entries["combine"].path("decisions.safetensors").stat().st_size < 1000


def test_settings_without_effect_change_no_key(bars):
    def keys(values):
        return [node.key({}) for node in recipe_with(values).plan(bars, "float32")]

    assert keys({}) == keys({"train.kinds": ["location", "name", "description"]})
    assert keys({}) == keys({"train.negative_ratio": 1, "model.fusion": "mmfb", "model.clip": "x"})
    lavt = {"model.family": "lavt"}
    assert keys(lavt) == keys(lavt | {"model.token_count": 5, "combine.location_threshold": 0.1})
    for change in ({"model.token_count": 5}, {"train.negative_ratio": 2}, {"seed": 1}):
        assert keys(change)[1] != keys({})[1]


def test_a_recomputed_model_equals_the_cached_one(run, tmp_path, monkeypatch):
    first = run().entries
    monkeypatch.setenv("SURG_HOME", str(tmp_path / "other"))
    second = Runner().run(recipe_with().plan(make_bars(), "float32")).entries
    assert [entry.digest for entry in first.values()] == [entry.digest for entry in second.values()]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"train.kinds": ["location"]}, r"train\.kinds: the first pass needs names"),
        ({"combine.kinds": ["name", "location"]}, r"combine\.kinds: .*combine\.refine"),
        ({"data.size": [40, 64]}, "multiples of 32"),
        ({"model.family": "tpsis", "model.gate": False}, "gate has no meaning"),
        ({"model.mix_prompts": True}, "mix_prompts has no meaning"),
        ({"model.weights": "pretrained"}, "swin_width and swin_depths need"),
        ({"predict.name": "The tool"}, r"predict\.name: .*must hold \{name\}"),
        ({"prompts.file": "absent.yaml"}, r"Cannot read .*absent\.yaml"),
        ({"data.fold": 0}, "has no folds"),
        ({"evaluate.cross_data": "bras"}, "No dataset is named 'bras'"),
        ({"evaluate.cross_fold": 1}, "cross_data is not"),
        ({"evaluate.cross_data": "bars", "evaluate.cross_fold": 1}, "cross_fold is 1.* 0 folds"),
    ],
)
def test_mistakes_stop_the_planning(bars, values, message):
    with pytest.raises(UserError, match=message):
        recipe_with(values).plan(bars, "float32")


def test_oracle_and_existence_metrics(bars, tmp_path):
    """Score a model that finds every class, and labels every bar as the first class."""
    decode_dataset(bars, (64, 128), None, tmp_path / "frames")
    frames = Frames(tmp_path / "frames")
    rows = frames.rows("val")
    rows = rows[~frames.present[rows, 1] & frames.present[rows, 1:].any(1)]
    masks = torch.from_numpy(frames.masks(rows))
    annotations = load_annotations(bars, rows)
    predictions = [
        (torch.stack([0.9 * (mask > 0), 0.8 * (mask == 2), 0.8 * (mask == 3)]), torch.ones(3) > 0)
        for mask in masks
    ]
    settings = {"class_ids": [1, 2, 3], "threshold": 0.5, "rules": "isinet"}
    metrics = score_predictions(predictions, annotations, frames, rows, **settings).metrics
    assert (metrics["challenge_iou"], metrics["oracle/challenge_iou"]) == (0, 100)
    assert metrics["absent_area"] == pytest.approx(100 * float((masks > 0).float().mean()))
    assert metrics["existence_precision"] == pytest.approx(100 * frames.present[rows, 1:].mean())
    assert metrics["existence_recall"] == 100


def package_and_load(recipe, entries, dataset, folder):
    folder.mkdir()
    recipe.package(entries, dataset, folder)
    return load_segmenter(folder, torch.device("cpu"))


@pytest.mark.slow
def test_a_trained_model_uses_its_text(tmp_path):
    """Train once, and check the metrics, another dataset, the packaged model and free text."""
    bars = make_bars(val_frames=24)
    make_bars("other", ("stapler", "grasper", "HOOK"))
    recipe = recipe_with(LONG_TRAINING | {"evaluate.cross_data": "other"})
    entries = Runner().run(recipe.plan(bars, "float32")).entries
    metrics = recipe.metrics(entries)
    assert metrics["val/isi_iou"] > 70
    assert metrics["val/miou"] > 70
    assert set(metrics) <= set(recipe.metric_names(bars))

    counts = load_file(entries["evaluate"].path(COUNTS_FILE))
    assert len(counts["videos"]) == 2
    assert frame_metrics(counts["terms"].sum(0), bars.classes)["mc_iou"] == metrics["val/mc_iou"]
    assert counts["confusion"].sum() == 24 * 32 * 64

    # The other dataset numbers the classes differently, spells one differently, and adds one.
    assert metrics["cross-shared/val/mc_iou"] > 50
    assert "cross/val/class_iou/stapler" in metrics
    assert "cross-shared/val/class_iou/stapler" not in metrics

    segmenter = package_and_load(recipe, entries, bars, tmp_path / "bundle")
    rescored, _counts = recipe.score_packaged(segmenter, entries, bars, "val")
    assert rescored == pytest.approx(entries["evaluate"].metrics, abs=0.05)

    rows = [row for row, split in enumerate(bars.splits()) if split == "val"]
    truths = np.stack([bars.mask(row) for row in rows])
    images = [np.asarray(bars.image(row)) for row in rows]
    correct = []
    for class_id, prompt in enumerate(["the hook", "the grasper", "the odd tool"], 1):
        for truth, result in zip(truths, segmenter.find(images, prompt), strict=True):
            named = truth == class_id
            if named.any():  # most of these frames hold another bar, which must stay out
                iou = (result.mask & named).sum() / (result.mask | named).sum()
                correct.append(iou > 0.6)
            else:
                correct.append(not result.present and result.existence < 0.5)
                assert result.present or not result.mask.any()
    assert np.mean(correct) > 0.9


@pytest.mark.parametrize("family", ["lavt", "tpsis"])
def test_models_without_an_existence_head_find_every_class(bars, run, tmp_path, family):
    values = {"model.family": family, "model.mix_prompts": family == "tpsis"}
    entries, recipe = run(values).entries, recipe_with(values)
    assert "predict-location" not in entries
    assert entries["evaluate"].metrics["val/existence_recall"] == 100
    segmenter = package_and_load(recipe, entries, bars, tmp_path / "bundle")
    rescored, _counts = recipe.score_packaged(segmenter, entries, bars, "val")
    assert rescored == pytest.approx(entries["evaluate"].metrics, abs=0.05)
    assert segmenter.find([np.zeros((9, 7, 3), np.uint8)], "hook")[0].existence is None


@pytest.mark.parametrize("family", ["rosis", "tpsis"])
def test_the_benchmark_measures_models_with_or_without_a_background_prompt(run, family):
    metrics = text_metrics(run({"model.family": family}).entries, "val")
    assert metrics["val/text/two_instrument_frames"] == 5
    assert np.isfinite(list(metrics.values())).all()


def test_cross_evaluation_needs_a_shared_class(bars):
    make_bars("other", ("stapler",))
    with pytest.raises(UserError, match="shares no class name"):
        recipe_with({"evaluate.cross_data": "other"}).plan(bars, "float32")


def test_cross_evaluation_refuses_frames_that_were_trained_on(bars):
    # Its validation frames are our last eight training frames.
    make_bars("resplit", train_frames=40)
    with pytest.raises(UserError, match="would train on 7 frames that 'resplit' holds out"):
        recipe_with({"evaluate.cross_data": "resplit"}).plan(bars, "float32")


def test_cross_evaluation_refuses_two_classes_with_one_prompt(bars, tmp_path):
    make_bars("other", ("HOOK", "stapler"))
    (file := tmp_path / "mine.yaml").write_text("classes: {stapler: {name: hook}}")
    values = {"evaluate.cross_data": "other", "predict.file": str(file)}
    with pytest.raises(UserError, match="'HOOK' and 'stapler' have the same prompt"):
        recipe_with(values).plan(bars, "float32")


def test_the_inference_code_imports_only_what_a_model_carries():
    modules = inference_modules()
    carried = {module.__name__ for module in modules}
    for module in modules:
        for node in ast.walk(ast.parse(inspect.getsource(module))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert "surg" not in ast.unparse(node), module
            if isinstance(node, ast.ImportFrom) and node.level:
                source = resolve_name("." * node.level + (node.module or ""), module.__package__)
                assert source in carried, module
