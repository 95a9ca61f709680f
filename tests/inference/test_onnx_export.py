import json

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from surg.errors import StoppedError
from surg.inference.bundle import open_bundle
from surg.inference.onnx_export import check_against_pytorch
from surg.registry.versions import BUNDLE_PATH

pytestmark = pytest.mark.usefixtures("promoted_home")


@pytest.mark.slow
def test_onnx_runtime_gives_the_models_labels(cli, model, segmenter, frames, tmp_path):
    path = tmp_path / "model.onnx"
    output = cli("export", "models:/main@champion", "--out", path, "--json")
    assert json.loads(output.out)["largest_difference"] < 1e-3 and output.err == ""
    session = onnxruntime.InferenceSession(path)
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata["classes"] == segmenter.classes
    size = metadata["size"][::-1]
    small = np.stack([Image.fromarray(f).resize(size, Image.Resampling.BILINEAR) for f in frames])
    (labels,) = session.run(["labels"], {"images": small})
    assert labels.any() and (labels == segmenter.segment(small)).mean() > 0.9999
    assert b"site-packages" not in path.read_bytes()

    altered = open_bundle(model / BUNDLE_PATH)
    with torch.no_grad():
        altered.model.head.classifier.bias[0] += 0.1
    with pytest.raises(StoppedError, match="Nothing was written"):
        check_against_pytorch(path.read_bytes(), altered)


def test_a_wrong_suffix_and_a_text_prompted_model_are_refused(cli, model, text_model, tmp_path):
    assert ".onnx" in cli("export", model, "--out", tmp_path / "notes.txt", status=2).err
    refusal = cli("export", text_model, "--out", tmp_path / "text.onnx", status=2)
    assert "text-prompted" in refusal.err
    assert not list(tmp_path.iterdir())
