"""What every pair of an encoder and a decoder must do. The pairs are those in docs/encoders.md."""

import copy
import re
import shutil
from functools import cache

import pytest
import torch
import torch.nn.functional as F

from surg.inference.bundle import open_bundle, read_bundle_metadata
from surg.inference.onnx_export import export_onnx
from surg.inference.packaging import SavedModel, package_model
from surg.models.build import (
    BACKBONE_FILE,
    HEAD_FILE,
    add_new_decoder,
    grow_classifier,
    load_model,
    new_encoder,
    save_model,
)
from surg.models.postprocess import Postprocessor
from surg.models.settings import ModelSettings, decoder_names
from tests.models.small_encoders import TIMM, random_frames, save_transformers_model
from tests.support import ROOT

SIZE = (51, 77)
CPU = torch.device("cpu")
IMAGES = random_frames(SIZE)
COMMON_REQUIREMENTS = {"numpy", "pillow", "safetensors", "torch"}


def documented_pairs():
    table = (ROOT / "docs/encoders.md").read_text().partition("## Tested pairs")[2]
    rows = re.findall(r"^\| ((?:timm|transformers) \w+) \|(.*)\|(.*)\|$", table, re.MULTILINE)
    return [
        (family, frozen, decoder)
        for family, with_trained, with_frozen in rows
        for frozen, decoders in ((False, with_trained), (True, with_frozen))
        for decoder in re.findall(r"`(.+?)`", decoders)
    ]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Return a function that builds a model with three classes."""

    @cache
    def shared_encoder(family, frozen, dilate):
        settings = {"frozen": frozen, "decoder": "deeplab" if dilate else "conv"}
        if family in TIMM:
            return new_encoder(ModelSettings(backbone=TIMM[family], **settings), None, SIZE)
        folder = tmp_path_factory.mktemp("checkpoint")
        save_transformers_model(folder, family)
        model = ModelSettings(backbone=str(folder), **settings)
        encoder = new_encoder(model, model.weights_source(), SIZE)
        shutil.rmtree(folder)  # nothing that follows may need it
        return encoder

    def build_model(family, frozen, decoder):
        torch.manual_seed(0)
        encoder = copy.deepcopy(shared_encoder(family, frozen, decoder == "deeplab" and not frozen))
        return add_new_decoder(encoder, ModelSettings(decoder=decoder, channels=8), 3, IMAGES)

    return build_model


def package(model, folder):
    save_model(folder, model)
    (bundle := folder / "bundle").mkdir()
    class_count = model.head.classifier.out_channels
    package_model(
        bundle,
        SavedModel(backbone=folder / BACKBONE_FILE, head=folder / HEAD_FILE, size=SIZE),
        classes=[f"class {index}" for index in range(class_count)],
        channels=list(range(class_count)),
        postprocessor=Postprocessor(),
    )
    return bundle


def test_every_decoder_is_in_a_documented_pair():
    assert {decoder for _, _, decoder in documented_pairs()} == set(decoder_names())


@pytest.mark.parametrize(("family", "frozen", "decoder"), documented_pairs())
def test_a_pair_trains_grows_and_is_restored(build, tmp_path, family, frozen, decoder):
    model = build(family, frozen, decoder)

    output = model(IMAGES)
    assert output.logits.shape == (2, 3, *SIZE)
    assert output.coarse_logits.shape[3] < SIZE[1] / 3  # stride 4 or coarser, but for rounding
    F.cross_entropy(output.logits, (IMAGES[..., 0] % 3).long()).backward()
    trained = model.head if frozen else model
    for name, weight in trained.named_parameters():
        if weight.requires_grad:
            assert weight.grad is not None and weight.grad.isfinite().all(), name
    assert next(trained.parameters()).grad.any()

    with torch.no_grad():
        before = model.eval()(IMAGES).coarse_logits
        grow_classifier(model.head, 4)
        logits = model(IMAGES).coarse_logits
        assert logits.shape[1] == 4
        torch.testing.assert_close(logits[:, :3], before)

        bundle = package(model, tmp_path)
        loaded = load_model(tmp_path / BACKBONE_FILE, tmp_path / HEAD_FILE, CPU)
        torch.testing.assert_close(loaded(IMAGES).coarse_logits, logits)
        torch.testing.assert_close(open_bundle(bundle, CPU).coarse_logits(IMAGES.numpy()), logits)

    libraries = {family.split()[0]}
    if decoder.startswith("smp."):
        libraries.add("segmentation-models-pytorch")
    assert set(read_bundle_metadata(bundle)["requirements"]) == COMMON_REQUIREMENTS | libraries


@pytest.mark.slow
@pytest.mark.parametrize(
    "pair", [("timm ViT", True, "conv"), ("transformers DINOv2", True, "smp.unet")], ids=str
)
def test_a_pair_exports_to_onnx(build, tmp_path, pair):
    export = export_onnx(package(build(*pair), tmp_path), tmp_path / "model.onnx")
    assert export.size == SIZE
    assert export.largest_difference < 1e-3
