"""Tests of blocks and losses, against torch's and transformers' own implementations."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from surg.models.cpu_ops import use_onednn_linear_layers
from surg.rosis.model.decoders import DeformableAttention
from surg.rosis.model.fusion import MMFB, PWAM, VLTF, SelectiveGate
from surg.rosis.model.layers import CrossAttention, instance_norm, pixel_centres
from surg.rosis.trainer import mask_loss, mixture_logits

WORD_MASK = torch.tensor([[True] * 5, [True] * 3 + [False] * 2])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def reference_attention(ours, queries, keys, mask=None):
    """Compute the same attention with `nn.MultiheadAttention`, on the weights of `ours`."""
    theirs = nn.MultiheadAttention(
        queries.shape[2], ours.heads, kdim=keys.shape[2], vdim=keys.shape[2], batch_first=True
    )
    layers = (ours.query, ours.key, ours.value)
    if theirs.in_proj_weight is None:
        theirs.q_proj_weight, theirs.k_proj_weight, theirs.v_proj_weight = (
            layer.weight for layer in layers
        )
    else:
        theirs.in_proj_weight = nn.Parameter(torch.cat([layer.weight for layer in layers]))
    theirs.in_proj_bias = nn.Parameter(torch.cat([layer.bias for layer in layers]))
    theirs.out_proj = ours.out
    return theirs(queries, keys, keys, None if mask is None else ~mask)[0]


def reference_instance_norm(sequence):
    return F.instance_norm(sequence.mT).mT


def test_heads_are_the_published_ones():
    assert [CrossAttention(width).heads for width in (128, 256, 512, 1024)] == [4, 8, 16, 32]


@pytest.mark.parametrize("norm", ["layer", "instance"])
@pytest.mark.parametrize("tokens", ["language", "spatial", "none"])
def test_mmfb(tokens, norm):
    block = MMFB(64, 12, tokens, 20, norm)
    pixels, words = torch.randn(2, 7, 64), torch.randn(2, 5, 12)
    normalise = nn.LayerNorm(64) if norm == "layer" else reference_instance_norm
    queries, context, mask = block.pixels(pixels), block.words(words), WORD_MASK
    if tokens == "language":
        context = normalise(
            reference_attention(block.gather, block.queries.expand(2, -1, -1), context, WORD_MASK)
        )
        mask = None
    if tokens == "spatial":
        summary = reference_attention(block.gather, block.queries.expand(2, -1, -1), queries)
        queries = reference_attention(block.scatter, queries, summary)
    expected = block.out[1](normalise(reference_attention(block.attention, queries, context, mask)))
    message = block(pixels, block.encode_text(words, WORD_MASK))[0]
    torch.testing.assert_close(message, expected, atol=1e-4, rtol=1e-4)


def test_pwam():
    block = PWAM(16, 12)
    pixels, words = torch.randn(2, 7, 16), torch.randn(2, 5, 12)
    layers = block.attention
    scores = reference_instance_norm(layers.query(pixels)) @ layers.key(words).mT / 16**0.5
    attended = scores.masked_fill(~WORD_MASK[:, None], -torch.inf).softmax(2) @ layers.value(words)
    attended = reference_instance_norm(layers.out(attended))
    expected = F.gelu(block.out(F.gelu(block.pixels(pixels)) * attended))
    torch.testing.assert_close(block(pixels, block.encode_text(words, WORD_MASK))[0], expected)


def test_vltf_starts_at_zero_and_has_blank_tokens():
    block = VLTF(16, 12, 20, words_attend=False)
    message, tokens = block(
        torch.randn(2, 7, 16), block.encode_text(torch.randn(2, 5, 12), WORD_MASK)
    )
    assert not message.any()
    assert tokens.shape == (2, 30, 16)
    assert (tokens[0] == tokens[1]).all(1).tolist() == [False] * 20 + [True] * 10


def test_onednn_linear_layers_equal_torchs():
    layer, sequence = nn.Linear(256, 256), torch.randn(2, 256, 200).mT
    expected = layer(sequence)
    use_onednn_linear_layers(layer)
    with torch.no_grad():
        torch.testing.assert_close(layer(sequence), expected)


def test_gate():
    gate = SelectiveGate(2)
    gate.first.weight.data = torch.eye(2)
    gate.second.weight.data = torch.tensor([[1.0, 5], [2, 5]])
    assert gate(torch.tensor([0.5, -1])).tolist() == pytest.approx([0.231059, -0.761594], abs=1e-6)


def test_instance_norm_leaves_out_padding():
    sequence = torch.randn(2, 5, 3)
    expected = reference_instance_norm(sequence[1:, :3])
    torch.testing.assert_close(instance_norm(sequence, WORD_MASK)[1:, :3], expected)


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
    logits = torch.randn(3, 2, 4, 5)
    target, valid = torch.rand(2, 3, 4, 5) < 0.6
    labels = torch.where(valid, target.long(), 255)
    expected = F.cross_entropy(logits, labels, torch.tensor([2 - weight, weight]), ignore_index=255)
    margin = logits[:, 1] - logits[:, 0]
    torch.testing.assert_close(mask_loss(margin, target, valid, weight), expected)
    assert mask_loss(margin, target, valid & False, weight) == 0


def test_mixture_logits_are_those_of_the_mixed_probability():
    logits, mixing = torch.randn(2, 3, 4, 5), torch.randn(2, 3)
    expected = torch.einsum("fp,fphw->fhw", mixing.softmax(1), logits.sigmoid())
    torch.testing.assert_close(mixture_logits(logits, mixing)[:, 0].sigmoid(), expected)
