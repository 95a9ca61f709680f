import pytest

from surg.models.build import new_encoder
from surg.models.settings import Architecture
from surg.training.layer_decay import layer_wise_groups
from tests.models.small_encoders import save_transformers_model


def rates(backbone, decay):
    """Return each weight's relative learning rate, by name, with the last block's at 2."""
    encoder = new_encoder(Architecture(backbone=backbone, decoder="conv"), None, (32, 32))
    groups = layer_wise_groups(encoder, lr_scale=2, decay=decay)
    grouped = [(weight, group.lr_scale) for group in groups for weight in group.parameters]
    rate_by_weight = dict(grouped)
    assert len(grouped) == len(rate_by_weight)
    return {name: rate_by_weight[weight] for name, weight in encoder.network.named_parameters()}


@pytest.mark.parametrize(
    ("backbone", "expected"),
    [
        (
            "test_vit",  # six blocks
            {
                "pos_embed": 2 / 64,
                "patch_embed.proj.weight": 2 / 64,
                "blocks.0.attn.qkv.weight": 2 / 32,
                "blocks.4.mlp.fc1.weight": 1,
                "blocks.5.norm1.bias": 2,
                "norm.weight": 2,
            },
        ),
        (
            "test_resnet",  # four stages of one block
            {
                "conv1.0.weight": 2 / 16,
                "layer1.0.conv1.weight": 2 / 8,
                "layer3.0.conv1.weight": 1,
                "layer4.0.conv1.weight": 2,
            },
        ),
    ],
)
def test_each_block_gets_a_share_of_the_next_ones_rate(backbone, expected):
    actual = rates(backbone, decay=0.5)
    assert {name: actual[name] for name in expected} == expected


def test_the_blocks_of_all_of_swins_stages_count(tmp_path):
    save_transformers_model(tmp_path, "transformers Swin")  # stages of 2, 1 and 1 blocks
    actual = rates(str(tmp_path), decay=0.5)
    by_block = [rate for name, rate in actual.items() if name.endswith("layernorm_before.weight")]
    assert by_block == [0.25, 0.5, 1, 2]


def test_without_decay_there_is_one_rate():
    assert set(rates("test_vit", decay=1).values()) == {2}
