import json
import shutil
from dataclasses import asdict

import pytest
import torch

from surg.errors import UserError
from surg.models.build import new_encoder
from surg.models.settings import Architecture, ModelSettings
from surg.pipeline.inputs import changed_input, external_input_digests
from surg.recipes.features import PretrainedFeatures
from surg.recipes.model_recipe import check_model
from surg.settings import dump_for_key
from tests.models.small_encoders import MEAN, STD, random_frames, save_transformers_model

SIZE = (64, 96)
IMAGES = random_frames(SIZE)
PIXELS = ((IMAGES / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2)


def load(folder, size=SIZE):
    model = ModelSettings(backbone=str(folder))
    return new_encoder(model, model.weights_source(), size).eval()


@pytest.mark.parametrize(
    ("family", "tower", "prefix_count"),
    [("ViT", "vit", 1), ("CLIP", "vision_model", 1), ("SigLIP", "vision_model", 0)],
)
def test_the_last_map_holds_the_checkpoints_patch_tokens(tmp_path, family, tower, prefix_count):
    original = getattr(save_transformers_model(tmp_path, f"transformers {family}"), tower)
    tokens = original(PIXELS, interpolate_pos_encoding=True).last_hidden_state
    last_map = load(tmp_path)(IMAGES)[-1]
    assert last_map.shape == (2, 16, 8, 12)
    cells = last_map.flatten(2).transpose(1, 2)
    torch.testing.assert_close(cells, tokens[:, prefix_count:], rtol=1e-4, atol=1e-4)


def test_a_resnet_gives_the_checkpoints_four_stages(tmp_path):
    original = save_transformers_model(tmp_path, "transformers ResNet")
    stages = original(PIXELS, output_hidden_states=True).hidden_states[1:]
    torch.testing.assert_close(load(tmp_path)(IMAGES), list(stages), rtol=1e-4, atol=1e-4)


def test_mae_neither_drops_nor_shuffles_patches(tmp_path):
    save_transformers_model(tmp_path, "transformers MAE")
    encoder = load(tmp_path)
    torch.testing.assert_close(encoder(IMAGES), encoder(IMAGES))


def test_an_older_checkpoint_without_a_processor_loads(tmp_path):
    original = save_transformers_model(tmp_path, "transformers CLIP")
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "preprocessor_config.json").unlink()
    torch.save(original.state_dict(), tmp_path / "pytorch_model.bin")
    encoder = load(tmp_path)
    torch.testing.assert_close(encoder.network.state_dict(), original.vision_model.state_dict())
    assert encoder.mean.round().tolist() == [123, 117, 104]


@pytest.mark.parametrize(
    ("file", "change"),
    [("config.json", {"hidden_act": "relu"}), ("preprocessor_config.json", {"image_std": 1})],
)
def test_keys_follow_the_content_of_the_folder_and_not_its_path(tmp_path, file, change):
    def keys(folder):
        name = str(folder)
        features = PretrainedFeatures(backbone=name, size=SIZE, weights=None, precision="float32")
        return dump_for_key(Architecture(backbone=name)), dump_for_key(features)

    save_transformers_model(first := tmp_path / "first", "transformers ViT")
    second = shutil.copytree(first, tmp_path / "second")
    assert keys(first) == keys(second)
    values = {"model.backbone": str(second)}
    recorded_by_sweep = external_input_digests([], values)

    (second / file).write_text(json.dumps(json.loads((second / file).read_text()) | change))
    assert all(old != new for old, new in zip(keys(first), keys(second), strict=True))
    assert changed_input([], values, recorded_by_sweep) == f"{second} (config)"


def test_the_spec_holds_no_path(tmp_path):
    save_transformers_model(tmp_path, "transformers ViT")
    assert tmp_path.name not in json.dumps(asdict(load(tmp_path).spec))


@pytest.mark.parametrize("change", [{"num_hidden_layers": 1}, {"hidden_size": 8}], ids=str)
def test_weights_that_do_not_fit_are_refused(tmp_path, change):
    save_transformers_model(encoder := tmp_path / "encoder", "transformers ViT")
    save_transformers_model(other := tmp_path / "other", "transformers ViT", **change)
    with pytest.raises(UserError, match=r"model\.weights: .* do not fit .* such as \w+\."):
        check_model(ModelSettings(backbone=str(encoder), weights=str(other)), SIZE, {})


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", None, "model.backbone: .* has no model.safetensors"),
        ("model.safetensors", "cut short", "model.weights: .* do not fit"),
        ("config.json", None, "model.backbone: .* has no config.json"),
        ("config.json", "{", "model.backbone: Cannot read .*config.json"),
        ("config.json", '{"architecture": "resnet18"}', "is not a transformers model"),
        ("config.json", '{"model_type": "mine"}', "transformers has no model of the type 'mine'"),
    ],
)
def test_a_broken_folder_is_refused(tmp_path, file, content, message):
    save_transformers_model(tmp_path, "transformers ViT")
    (tmp_path / file).unlink()
    if content:
        (tmp_path / file).write_text(content)
    with pytest.raises(UserError, match=message):
        check_model(ModelSettings(backbone=str(tmp_path)), SIZE, {})


def test_a_text_model_is_refused(tmp_path):
    save_transformers_model(tmp_path, "transformers BERT")
    with pytest.raises(UserError, match=r"gives no feature maps .* not a vision model"):
        check_model(ModelSettings(backbone=str(tmp_path)), SIZE, {})
