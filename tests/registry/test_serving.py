"""Tests loading and serving a promoted model in a process that cannot import surg."""

import sys

import numpy as np
import pytest
from PIL import Image

from surg.inference.bundle import open_bundle
from surg.registry.versions import BUNDLE_PATH
from tests.registry.serving import served, without_surg
from tests.support import ROOT, command

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("promoted_home")]

SHAPES = [(1, 128, 224), (11, 37, 53), (2, 301, 1)]
PROMPT = "the hook"
LOAD_AND_PREDICT = f"""
import sys, mlflow, numpy as np
try:
    import surg
    sys.exit("surg can be imported")
except ImportError:
    pass
batches = np.load("batches.npz")
models = {{n: mlflow.pyfunc.load_model(f"models:/{{n}}@champion") for n in ("main", "text")}}
results = {{name + key: models[name].predict(batches[key]) for name in models for key in batches}}
results["found"] = models["text"].predict(batches["1"], params={{"prompt": "{PROMPT}"}})
np.savez("results.npz", **results)
"""


@pytest.fixture
def batches(frames):
    return [
        np.stack([Image.fromarray(frame).resize((width, height)) for frame in frames[:count]])
        for count, height, width in SHAPES
    ]


def test_both_families_load_and_predict(text_model, segmenter, batches, tmp_path):
    np.savez(tmp_path / "batches.npz", **{str(index): batch for index, batch in enumerate(batches)})
    command(sys.executable, "-c", LOAD_AND_PREDICT, cwd=tmp_path, **without_surg(tmp_path))
    results = np.load(tmp_path / "results.npz")
    text_segmenter = open_bundle(text_model / BUNDLE_PATH)
    assert results["main0"].any()
    for name, reference in (("main", segmenter), ("text", text_segmenter)):
        for index, batch in enumerate(batches):
            assert results[f"{name}{index}"].shape == SHAPES[index]
            assert (results[f"{name}{index}"] == reference.segment(batch)).mean() > 0.9999
    masks = [result.mask for result in text_segmenter.find(batches[1], PROMPT)]
    assert np.array_equal(results["found"], masks)


@pytest.mark.parametrize(("name", "fixture"), [("main", "model"), ("text", "text_model")])
def test_mlflow_serves_it(name, fixture, request, batches, tmp_path):
    reference = open_bundle(request.getfixturevalue(fixture) / BUNDLE_PATH)
    with served(f"models:/{name}@champion", tmp_path) as predict:
        for batch in batches:
            labels = predict({"inputs": batch.tolist()})
            assert labels.shape == batch.shape[:3]
            assert (labels == reference.segment(batch)).mean() > 0.9999
        if name == "text":
            (mask,) = predict({"inputs": batches[0].tolist(), "params": {"prompt": PROMPT}})
            assert np.array_equal(mask, reference.find(batches[0], PROMPT)[0].mask)


def test_a_model_needs_no_surg_and_holds_no_pixels(model, text_model):
    for folder in (model, text_model):
        for name in ("requirements.txt", "conda.yaml", "python_env.yaml"):
            assert "surg" not in (folder / name).read_text()
        assert "torch==" in (folder / "requirements.txt").read_text()
        assert str(ROOT / "surg") not in (folder / "MLmodel").read_text()
    weights = {path.name for path in model.rglob("*.safetensors")}
    assert weights == {"backbone.safetensors", "head.safetensors"}
    assert not [path for path in model.rglob("*") if path.suffix in (".jpg", ".png", ".arrow")]
