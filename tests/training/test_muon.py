"""Tests Muon against torch's, which takes only plain matrices, and against AdamW for the rest."""

import pytest
import torch
from torch import nn

from surg.training.checkpoint import LoopState, load_checkpoint, save_checkpoint
from surg.training.muon import Muon, orthogonalise

OPTIONS = {"lr": 0.01, "weight_decay": 0.1}


def update(optimizer, weights, gradients):
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient.reshape(weight.shape).clone()
    optimizer.step()


@pytest.mark.parametrize("shape", [(16, 40), (40, 16)])
def test_orthogonalising_approaches_the_polar_factor(shape):
    matrix = torch.randn(shape, generator=torch.manual_seed(0))
    left, _values, right = torch.linalg.svd(matrix, full_matrices=False)
    in_singular_basis = left.T @ orthogonalise(matrix) @ right.T
    assert torch.allclose(in_singular_basis, torch.eye(16), atol=0.35)
    assert torch.allclose(in_singular_basis, in_singular_basis.diag().diag(), atol=1e-3)


def test_a_kernel_follows_torchs_muon_and_a_bias_follows_adamw():
    torch.manual_seed(0)
    layer = nn.Conv2d(16, 24, 3).to(memory_format=torch.channels_last)
    start = layer.weight.detach().flatten(1).clone()
    matrix, bias = nn.Parameter(start.clone()), nn.Parameter(layer.bias.detach().clone())
    ours = Muon(layer.parameters(), **OPTIONS)
    muon = torch.optim.Muon([matrix], momentum=0.9, adjust_lr_fn="match_rms_adamw", **OPTIONS)
    adamw = torch.optim.AdamW([bias], **OPTIONS)
    for _ in range(5):
        gradients = [torch.randn_like(matrix), torch.randn_like(bias)]
        update(ours, layer.parameters(), gradients)
        update(muon, [matrix], gradients[:1])
        update(adamw, [bias], gradients[1:])
    # torch orthogonalises in bfloat16.
    assert (layer.weight.flatten(1) - matrix).norm() < 0.03 * (matrix - start).norm()
    assert torch.allclose(layer.bias, bias)


def test_a_classifier_follows_adamw_however_many_classes_it_has():
    gradient = torch.randn(19, 32, generator=torch.manual_seed(0))
    ours, expected = nn.Parameter(torch.ones(19, 32)), nn.Parameter(torch.ones(19, 32))
    update(Muon([{"params": [ours], "is_classifier": True}]), [ours], [gradient])
    update(torch.optim.AdamW([expected]), [expected], [gradient])
    assert torch.equal(ours, expected)


def test_a_checkpoint_continues_the_same(tmp_path):
    torch.manual_seed(0)
    layer = nn.Linear(16, 16)
    first, second = ([torch.randn(16, 16), torch.randn(16)] for _ in range(2))
    optimizer = Muon(layer.parameters(), fused=True)
    update(optimizer, layer.parameters(), first)
    save_checkpoint(tmp_path / "checkpoint", layer, optimizer, LoopState())
    resumed_layer = nn.Linear(16, 16)
    resumed = Muon(resumed_layer.parameters(), fused=True)
    load_checkpoint(tmp_path / "checkpoint", resumed_layer, resumed)
    update(optimizer, layer.parameters(), second)
    update(resumed, resumed_layer.parameters(), second)
    assert torch.equal(layer.weight, resumed_layer.weight)
