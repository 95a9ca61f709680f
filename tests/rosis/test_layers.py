"""Blocks and losses, against torch's and transformers' own implementations."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from surg.rosis.model.decoders import DeformableAttention
from surg.rosis.model.fusion import MMFB, PWAM, VLTF, Gate
from surg.rosis.model.layers import Attention, instance_norm, pixel_centres, with_fast_linear_layers
from surg.rosis.trainer import mask_loss, mixed_logits

REAL = torch.tensor([[True] * 5, [True] * 3 + [False] * 2])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def reference_attention(ours, queries, keys, real=None):
    theirs = nn.MultiheadAttention(
        queries.shape[2], ours.heads, kdim=keys.shape[2], vdim=keys.shape[2], batch_first=True
    )
    layers = (ours.query, ours.key, ours.value)
    if theirs.in_proj_weight is None:
        theirs.q_proj_weight, theirs.k_proj_weight, theirs.v_proj_weight = (
            x.weight for x in layers
        )
    else:
        theirs.in_proj_weight = nn.Parameter(torch.cat([layer.weight for layer in layers]))
    theirs.in_proj_bias = nn.Parameter(torch.cat([layer.bias for layer in layers]))
    theirs.out_proj = ours.out
    return theirs(queries, keys, keys, None if real is None else ~real)[0]


def reference_instance_norm(sequence):
    return F.instance_norm(sequence.mT).mT


def test_heads_are_the_published_ones():
    assert [Attention(width).heads for width in (128, 256, 512, 1024)] == [4, 8, 16, 32]


@pytest.mark.parametrize("norm", ["layer", "instance"])
@pytest.mark.parametrize("tokens", ["language", "spatial", "none"])
def test_mmfb(tokens, norm):
    block, pixels, words = (
        MMFB(64, 12, tokens, 20, norm),
        torch.randn(2, 7, 64),
        torch.randn(2, 5, 12),
    )
    normalise = nn.LayerNorm(64) if norm == "layer" else reference_instance_norm
    x, z, real = block.pixels(pixels), block.words(words), REAL
    if tokens == "language":
        z = normalise(reference_attention(block.gather, block.queries.expand(2, -1, -1), z, REAL))
        real = None
    if tokens == "spatial":
        summary = reference_attention(block.gather, block.queries.expand(2, -1, -1), x)
        x = reference_attention(block.scatter, x, summary)
    expected = block.out[1](normalise(reference_attention(block.attention, x, z, real)))
    found = block(pixels, block.read(words, REAL))[0]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_pwam():
    block, pixels, words = PWAM(16, 12), torch.randn(2, 7, 16), torch.randn(2, 5, 12)
    layers = block.attention
    scores = reference_instance_norm(layers.query(pixels)) @ layers.key(words).mT / 16**0.5
    heard = scores.masked_fill(~REAL[:, None], -torch.inf).softmax(2) @ layers.value(words)
    heard = reference_instance_norm(layers.out(heard))
    expected = F.gelu(block.out(F.gelu(block.pixels(pixels)) * heard))
    torch.testing.assert_close(block(pixels, block.read(words, REAL))[0], expected)


def test_vltf_starts_silent_and_has_blank_tokens():
    block = VLTF(16, 12, 20, words_attend=False)
    message, tokens = block(torch.randn(2, 7, 16), block.read(torch.randn(2, 5, 12), REAL))
    assert not message.any()
    assert tokens.shape == (2, 30, 16)
    assert (tokens[0] == tokens[1]).all(1).tolist() == [False] * 20 + [True] * 10


def test_fast_linear_layers_give_the_same():
    layer, sequence = nn.Linear(256, 256), torch.randn(2, 256, 200).mT
    expected = layer(sequence)
    with torch.no_grad():
        torch.testing.assert_close(with_fast_linear_layers(layer)(sequence), expected)


def test_gate():
    gate = Gate(2)
    gate.first.weight.data, gate.second.weight.data = torch.eye(2), torch.tensor([[1.0, 5], [2, 5]])
    assert gate(torch.tensor([0.5, -1])).tolist() == pytest.approx([0.231059, -0.761594], abs=1e-6)


def test_instance_norm_leaves_out_padding():
    sequence = torch.randn(2, 5, 3)
    expected = reference_instance_norm(sequence[1:, :3])
    torch.testing.assert_close(instance_norm(sequence, REAL)[1:, :3], expected)


def test_deformable_attention_equals_mask2formers():
    from transformers import Mask2FormerConfig
    from transformers.models.mask2former import modeling_mask2former as reference

    ours, sizes = DeformableAttention(32), [(4, 6), (2, 3), (1, 2)]
    theirs = reference.Mask2FormerPixelDecoderEncoderMultiscaleDeformableAttention(32, 8, 3, 4)
    reference.Mask2FormerPreTrainedModel(Mask2FormerConfig())._init_weights(theirs)
    torch.testing.assert_close(ours.offsets.bias, theirs.sampling_offsets.bias)
    for weight in ours.parameters():
        nn.init.normal_(weight, std=0.2)
    theirs.sampling_offsets, theirs.attention_weights = ours.offsets, ours.weights
    theirs.value_proj, theirs.output_proj = ours.value, ours.out
    queries, values = torch.randn(2, 2, 32, 32)
    points = reference.Mask2FormerPixelDecoderEncoderOnly.get_reference_points(
        sizes, torch.ones(2, 3, 2), "cpu"
    )
    expected, _ = theirs(
        queries, encoder_hidden_states=values, reference_points=points, spatial_shapes_list=sizes
    )
    centres = torch.cat([pixel_centres(size, "cpu") for size in sizes])
    torch.testing.assert_close(ours(queries, values, centres, sizes), expected)


@pytest.mark.parametrize("weight", [1.0, 1.1])
def test_mask_loss_is_two_class_cross_entropy(weight):
    logits, target, counted = torch.randn(3, 2, 4, 5), *(torch.rand(2, 3, 4, 5) < 0.6)
    labels = torch.where(counted, target.long(), 255)
    expected = F.cross_entropy(logits, labels, torch.tensor([2 - weight, weight]), ignore_index=255)
    margin = logits[:, 1] - logits[:, 0]
    torch.testing.assert_close(mask_loss(margin, target, counted, weight), expected)
    assert mask_loss(margin, target, counted & False, weight) == 0


def test_mixed_logits_are_those_of_the_mixed_probability():
    logits, trust = torch.randn(2, 3, 4, 5), torch.randn(2, 3)
    expected = torch.einsum("fp,fphw->fhw", trust.softmax(1), logits.sigmoid())
    torch.testing.assert_close(mixed_logits(logits, trust)[:, 0].sigmoid(), expected)
