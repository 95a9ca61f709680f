"""Tests the `diagnose` stage, after tiny runs of the whole recipe."""

import csv

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from surg.continual.plots import PlotClasses, draw_feature_tsne
from surg.data.store.frames import Frames
from surg.metrics.embedding import separation, tsne
from surg.models.build import BACKBONE_FILE, HEAD_FILE, load_model
from surg.pipeline.loading import build_recipe
from surg.recipes.decode import FRAMES_FILE
from tests.rebalance.backgrounds.toys import run, store, toy_frames

# TeX that does not parse, a formula, a name that legends would hide, and letters beyond the font.
CLASSES = ["background", r"$\frac{$ grasper", "=1+1", '_clip, "鉗子"']
SOURCES = ["robot"] * 12 + ["robot", "@lap", "robot", "unseen", "unseen"]
TINY = {
    "data.size": (32, 48),
    "data.task": "1-1",
    "model.backbone": "test_resnet",
    "model.weights": "random",
    "model.channels": 16,
    "model.aspp_rates": (1,),
    "base.lr": 0.01,
    "base.min_updates": 30,
    "incremental.method": "mib",
    "incremental.lr": 0.005,
    "incremental.min_updates": 40,
    "rebalance.lr": 0.005,
    "rebalance.min_updates": 40,
    "blend.samples": 16,
    **{f"{stage}.epochs": 0 for stage in ("base", "incremental", "rebalance")},
}
PICTURES = {"head_bias", "head_tsne", "feature_tsne", "confusion", "forgetting"}


@pytest.fixture(scope="module")
def diagnose(tmp_path_factory):
    """Return a function that runs the recipe with diagnostics, and returns state and metrics."""
    home = tmp_path_factory.mktemp("home")

    def diagnose(values):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SURG_HOME", str(home))
            images, masks = toy_frames()
            masks[:, 1:8, 28:42] = 3
            masks[13][masks[13] > 1] = 0  # the source "@lap" shows no added class
            images[masks == 2], images[masks == 3] = (0, 0, 255), (255, 255, 0)
            dataset = store("odd", images, masks, CLASSES, SOURCES)
            recipe = build_recipe("surgcss", TINY | values)
            plan = recipe.plan(dataset, "float32")
            assert plan[-1].name == "evaluate"
            state = run(plan + recipe.diagnosis(dataset, plan))
            return state, recipe.metrics(state.entries)

    return diagnose


@pytest.fixture(scope="module")
def result(diagnose):
    return diagnose({})


def read_table(state, name):
    path = state.entries["diagnose"].path(f"views/{name}.csv")
    header, *rows = csv.reader(path.read_text("utf-8").splitlines())
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


def picture_names(state):
    files = state.entries["diagnose"].manifest.files
    return {name.removeprefix("views/")[:-4] for name in files if name.endswith(".png")}


def predict_validation_frames(state):
    """Return the evaluated model's output on the validation frames, and their masks."""
    backbone = state.entries["incremental-2"].path(BACKBONE_FILE)
    head = state.entries["fuse"].path(HEAD_FILE)
    model = load_model(backbone, head, torch.device("cpu"))
    frames = Frames(state.entries["data"].path(FRAMES_FILE))
    rows = frames.rows("val")
    with torch.no_grad():
        output = model(torch.tensor(frames.images(rows)))
    return output, frames.masks(rows)


def test_postprocessing_hides_no_forgetting(diagnose, result):
    _state, plain = result
    _state, emptied = diagnose({"postprocess.enabled": True, "postprocess.min_area": 0.9})
    assert emptied["val/miou"] < plain["val/miou"]
    assert emptied["val/mean_forgetting"] == plain["val/mean_forgetting"]


def test_each_source_is_scored_on_its_own_frames_and_classes(result):
    state, metrics = result
    output, masks = predict_validation_frames(state)
    predicted = output.logits.argmax(1).numpy()

    def mean_iou(frames, class_ids):
        pairs = [(masks[frames] == c, predicted[frames] == c) for c in class_ids]
        return 100 * np.mean([(a & b).sum() / (a | b).sum() for a, b in pairs])

    expected = {
        "@lap/miou": mean_iou([1], [0, 1]),
        "@lap/miou_old": mean_iou([1], [1]),
        "@lap/miou_instruments": mean_iou([1], [1]),
        "robot/miou": mean_iou([0, 2], [0, 1, 2, 3]),
        "robot/miou_old": mean_iou([0, 2], [1]),
        "robot/miou_new": mean_iou([0, 2], [2, 3]),
        "robot/miou_instruments": mean_iou([0, 2], [1, 2, 3]),
    }
    found = {k.removeprefix("val/source/"): v for k, v in metrics.items() if "/source/" in k}
    assert found == pytest.approx(expected)
    assert len(set(found.values())) > 4  # a model that had learned nothing would prove little
    assert read_table(state, "sources")["'@lap"]["New"] == ""


def test_the_confusion_table_has_truth_in_rows_and_names_as_text(result):
    output, masks = predict_validation_frames(result[0])
    predicted = output.logits.argmax(1).numpy()
    rows = read_table(result[0], "confusion")
    assert list(rows) == list(rows["background"]) == [*CLASSES[:2], "'=1+1", CLASSES[3]]
    for true, row in enumerate(rows.values()):
        expected = np.bincount(predicted[masks == true], minlength=4)
        assert [int(count) for count in row.values()] == expected.tolist()


def test_forgetting_is_the_iou_lost_since_a_class_was_learned(result):
    state, metrics = result
    lost = [
        state.entries[stage].metrics[f"val/iou/{name}"] - metrics[f"val/iou/{name}"]
        for stage, name in zip(("base", "incremental-1", "incremental-2"), CLASSES[1:], strict=True)
    ]
    assert len(set(lost)) == 3
    assert [metrics[f"val/forgetting/{name}"] for name in CLASSES[1:]] == pytest.approx(lost)
    assert metrics["val/mean_forgetting"] == pytest.approx(np.mean(lost[:2]))
    curve = state.entries["diagnose"].manifest.curves["val/forgetting_by_step/=1+1"]
    assert [step for step, _ in curve] == [2, 3]


def test_head_bias_compares_the_learned_head_with_the_scored_one(result):
    state, _ = result
    for stage, when in (("incremental-2", "before"), ("fuse", "after")):
        weights = load_file(state.entries[stage].path(HEAD_FILE))["classifier.weight"]
        rows = read_table(state, "head_bias").values()
        found = [float(row[f"mean weight, {when} rebalancing"]) for row in rows]
        assert found == pytest.approx(weights.mean((1, 2, 3)).tolist(), rel=1e-4)


def test_the_embedding_is_of_the_scored_models_instrument_features(diagnose, monkeypatch):
    embedded = []
    monkeypatch.setattr(
        "surg.rebalance.diagnostics.tsne", lambda rows: embedded.append(rows) or tsne(rows)
    )
    state, metrics = diagnose({"fuse.lambda": 0.5})
    output, masks = predict_validation_frames(state)
    features = output.features.repeat_interleave(4, 2).repeat_interleave(4, 3).numpy()
    regions = [(row, c) for row in range(3) for c in (1, 2, 3) if (masks[row] == c).any()]
    means = np.array([features[row][:, masks[row] == c].mean(1) for row, c in regions])
    expected = means / np.linalg.norm(means, axis=1, keepdims=True)
    np.testing.assert_allclose(embedded[-1], expected, atol=1e-5)
    scores = separation(tsne(embedded[-1]), np.array([c for _, c in regions]))
    assert {name: metrics[f"val/tsne_{name}"] for name in ("db", "ch", "wcss")} == scores
    assert metrics["val/tsne_wcss_before_rebalance"] != scores["wcss"]
    assert picture_names(state) == PICTURES


def test_without_rebalancing_it_describes_what_rebalancing_starts_from(diagnose, result):
    state, metrics = diagnose({"rebalance.enabled": False})
    assert state.computed == ["evaluate", "diagnose"]
    assert picture_names(state) == PICTURES
    assert metrics["val/tsne_db"] == result[1]["val/tsne_db_before_rebalance"]
    assert not [name for name in metrics if "before" in name]


def test_another_fusion_reuses_all_training(diagnose, result):
    assert diagnose({"fuse.top_k": 0.3})[0].computed == ["fuse", "evaluate", "diagnose"]


@pytest.mark.parametrize(
    ("values", "columns"),
    [({"rebalance.after": "each"}, 5), ({"incremental.method": "offline"}, 3)],
)
def test_the_forgetting_table_has_a_column_for_each_trained_step(values, columns, diagnose):
    quick = {f"{stage}.max_updates": 2 for stage in ("base", "incremental", "rebalance")}
    state, _ = diagnose(values | quick)
    assert len(read_table(state, "forgetting")["'=1+1"]) == columns


def test_a_single_step_with_one_class_has_nothing_to_forget_or_separate(diagnose):
    state, metrics = diagnose({"rebalance.enabled": False, "data.class_order": ["=1+1"]})
    assert picture_names(state) == PICTURES
    assert "val/source/robot/miou_old" in metrics
    assert not [name for name in metrics if "forgetting" in name or "tsne" in name]


def test_legends_show_every_name_as_it_is_written(tmp_path):
    from matplotlib import rc_context

    path, names = tmp_path / "figure.svg", ["background", "_hook", "$5 or $6"]
    with rc_context({"svg.fonttype": "none", "text.usetex": True}):
        draw_feature_tsne(path, PlotClasses([0, 1, 2], names, 1), np.array([1, 2]), {"": np.eye(2)})
    assert all(f">{name}</text>" in path.read_text() for name in names[1:])
