import torch

from surg.models.cpu_ops import argmax_channels, use_channels_last
from surg.models.decoders import deeplab
from surg.models.network import DecoderSpec


def test_the_heads_gradients_match_those_with_torch_cat(monkeypatch):
    torch.manual_seed(0)
    spec = DecoderSpec(
        name="deeplab",
        in_channels=[4, 6],
        strides=[4, 16],
        channels=8,
        class_count=3,
        aspp_rates=[2],
    )
    head = deeplab.DeepLabDecoder(spec)
    use_channels_last(head)
    stages = [torch.randn(2, 4, 8, 12), torch.randn(2, 6, 2, 3)]

    def gradients():
        loss = head(stages, (32, 48)).logits.sin().sum()
        return torch.autograd.grad(loss, list(head.parameters()))

    tuned = gradients()
    monkeypatch.setattr(deeplab, "concat_channels", lambda maps: torch.cat(maps, 1))
    torch.testing.assert_close(tuned, gradients(), rtol=1e-3, atol=1e-3)


def test_argmax_channels_matches_argmax_even_on_ties():
    logits = torch.randint(3, (2, 5, 8, 12), generator=torch.Generator().manual_seed(0)).float()
    assert torch.equal(argmax_channels(logits), logits.argmax(1))
