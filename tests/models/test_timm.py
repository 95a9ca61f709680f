import pytest
import timm
import torch
from safetensors.torch import save_file

from surg.errors import UserError
from surg.models.build import complete_encoder_spec, new_encoder
from surg.models.encoders.timm import TimmEncoder
from surg.models.network import EncoderSpec
from surg.models.settings import Architecture, ModelSettings
from surg.recipes.model_recipe import check_model
from surg.settings import dump_for_key
from tests.models.small_encoders import random_frames

SIZE = (135, 250)
PYRAMID = [(32, 64), (16, 32), (8, 16), (4, 8)]  # of 128×256, the nearest multiple of 32


@pytest.mark.parametrize(
    ("name", "channels", "grids"),
    [
        ("convnext_atto", [40, 80, 160, 320], PYRAMID),
        ("swin_tiny_patch4_window7_224", [96, 192, 384, 768], PYRAMID),
        ("hiera_tiny_224", [96, 192, 384, 768], PYRAMID),
        ("vgg11", [256, 512, 512, 512], PYRAMID),
        ("vit_small_patch14_reg4_dinov2", [384, 384], [(10, 18)] * 2),
        ("mixer_s32_224", [512, 512], [(7, 7)] * 2),  # its weights fit only 224×224
    ],
)
def test_maps_cover_the_frame_at_any_size(name, channels, grids):
    spec = complete_encoder_spec(Architecture(backbone=name, decoder="conv"), SIZE)
    with torch.device("meta"):
        maps = TimmEncoder(spec).encode(torch.zeros(1, *SIZE, 3))
    assert [feature_map.shape[1] for feature_map in maps] == channels
    assert [feature_map.shape[2:] for feature_map in maps] == grids


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_byobnet"])
def test_deeplab_gets_the_network_of_the_first_release(name):
    torch.manual_seed(0)
    released = timm.create_model(
        name, features_only=True, output_stride=16, out_indices=(1, 2, 3, 4)
    ).eval()
    torch.manual_seed(0)
    encoder = new_encoder(Architecture(backbone=name), None, SIZE).eval()
    images = random_frames(SIZE)
    pixels = ((images - encoder.mean) / encoder.std).permute(0, 3, 1, 2)
    torch.testing.assert_close(encoder(images), released(pixels), rtol=0, atol=0)


def test_the_hub_spelling_names_the_same_encoder():
    short, long = Architecture(backbone="test_vit"), Architecture(backbone="timm/test_vit")
    assert long.encoder_spec(SIZE) == EncoderSpec(family="timm", name="test_vit", size=SIZE)
    assert dump_for_key(long) == dump_for_key(short)
    assert dump_for_key(short)["backbone"] == "test_vit"


def saved_weights(folder, name, without=None):
    weights = timm.create_model(name).state_dict()
    weights.pop(without, None)
    save_file(weights, folder / "model.safetensors")
    return weights


def test_a_vit_loads_weights_that_were_trained_at_another_size(tmp_path):
    weights = saved_weights(tmp_path, "test_vit")
    model = ModelSettings(backbone="test_vit", weights=str(tmp_path), decoder="conv")
    network = new_encoder(model, model.weights_source(), SIZE).network
    assert network.pos_embed.shape[1] == 1 + 8 * 16
    assert network.blocks[-1].mlp.fc2.weight.equal(weights["blocks.5.mlp.fc2.weight"])


@pytest.mark.parametrize(
    ("saved", "without"),
    [("test_vit", None), ("test_resnet", "layer2.0.conv1.weight")],
    ids=["another network", "one is missing"],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, saved, without):
    saved_weights(tmp_path, saved, without)
    with pytest.raises(UserError, match=r"model\.weights: .* do not fit 'test_resnet'"):
        check_model(ModelSettings(backbone="test_resnet", weights=str(tmp_path)), SIZE, {})


def test_missing_weights_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"model\.weights: .* has no model\.safetensors"):
        check_model(ModelSettings(backbone="test_resnet", weights=str(tmp_path)), SIZE, {})


def test_a_network_without_feature_maps_is_refused(monkeypatch):
    def tokens_only(self, pixels, **options):
        return [self.forward_features(pixels)]

    monkeypatch.setattr(timm.models.VisionTransformer, "forward_intermediates", tokens_only)
    with pytest.raises(UserError, match=r"model\.backbone: 'test_vit' gives no feature maps"):
        check_model(ModelSettings(backbone="test_vit"), SIZE, {})
