"""CDL, Dice and calibration, against values computed independently."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from torch import nn

from surg.data.store.dataset import IGNORE
from surg.models.lookup import build_decoder
from surg.models.network import DecoderSpec
from surg.rebalance.calibration import add_offsets_to_bias, fit_offsets
from surg.rebalance.cdl import binary_cross_entropy, contrastive
from surg.rebalance.trainer import (
    RebalanceLearner,
    RebalanceSchedule,
    subsample_labels,
)
from surg.training.losses.dice import soft_dice

SEEDS = range(8)


def random_maps(seed):
    torch.manual_seed(seed)
    labels = torch.randint(4, (2, 5, 7))
    labels[torch.rand(labels.shape) < 0.2] = IGNORE
    return 3 * torch.randn(2, 4, 5, 7), labels


@pytest.mark.parametrize(
    ("second", "same", "margin", "expected"),
    [
        ((0, 5), True, 1, 1.0),  # at right angles, d = 2
        ((0, 5), False, 1, 0.0),
        ((0, 5), False, 3, 0.5),
        ((3, 4), True, 1, 0.4),  # d = 0.4² + 0.8²
        ((3, 4), False, 1, 0.1),  # the hinge is on d, and not on its root
    ],
)
def test_contrastive_term_by_hand(second, same, margin, expected):
    features = torch.tensor([(2.0, 0.0), second]).T.reshape(1, 2, 1, 2)
    coverage, class_ids = torch.eye(2).reshape(1, 2, 1, 2), torch.tensor([[1, 1 if same else 2]])
    assert contrastive(features, coverage, class_ids, margin) == pytest.approx(expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_contrastive_term_averages_the_visible_pairs(seed):
    torch.manual_seed(seed)
    features, class_ids = torch.randn(5, 6, 3, 4), torch.randint(1, 3, (5, 3))
    masks = (torch.rand(5, 3, 3, 4) < 0.4) & (torch.rand(5, 3, 1, 1) < 0.8)
    terms = []
    for feature_maps, paste_masks, paste_classes in zip(features, masks, class_ids, strict=True):
        for later in (1, 2):
            if paste_masks[0].any() and paste_masks[later].any():
                first, second = (
                    feature_maps[:, paste_masks[paste]].mean(1) for paste in (0, later)
                )
                distance = 2 - 2 * float(F.cosine_similarity(first, second, 0))
                terms.append(
                    distance if paste_classes[0] == paste_classes[later] else max(0, 2.5 - distance)
                )
    loss = contrastive(features, masks.float(), class_ids, 2.5)
    assert loss == pytest.approx(np.mean(terms) / 2, abs=1e-5)


@pytest.mark.parametrize("pastes", [1, 2])
def test_no_pair_gives_no_loss_and_no_gradient(pastes):
    features = torch.rand(2, 3, 2, 2, requires_grad=True)
    coverage = torch.ones(2, pastes, 2, 2)
    coverage[:, 0] = 0
    loss = contrastive(features, coverage, torch.ones(2, pastes), 1)
    loss.backward()
    assert loss == 0
    assert (features.grad == 0).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_sigmoid_term_matches_torch(seed):
    logits, labels = random_maps(seed)
    valid = labels != IGNORE
    one_hot = F.one_hot(labels[valid], 4).float()
    expected = F.binary_cross_entropy_with_logits(logits.permute(0, 2, 3, 1)[valid], one_hot)
    assert binary_cross_entropy(logits, labels) == pytest.approx(float(expected), abs=1e-5)


def test_dice_by_hand():
    labels = torch.tensor([[[0, 0, 0, 1, IGNORE]]])
    logits = 100 * F.one_hot(torch.tensor([[[0, 0, 1, 1, 1]]])).permute(0, 3, 1, 2).float()
    assert soft_dice(logits, labels) == pytest.approx(1 - (5 / 6 + 3 / 4) / 2)


def test_the_learner_weights_each_term_and_maps_ids_to_channels():
    torch.manual_seed(0)
    spec = DecoderSpec(
        name="deeplab",
        in_channels=[3, 5],
        strides=[4, 8],
        channels=4,
        class_count=3,
        aspp_rates=[1],
    )
    head = build_decoder(spec).eval()
    channels = (0, 7, 2)
    targets = torch.randint(3, (2, 8, 8))
    batch = {
        "map-0": torch.rand(2, 2, 2, 3),
        "map-1": torch.rand(2, 1, 1, 5),
        "labels": torch.tensor(channels)[targets].byte(),
        "coverage": torch.rand(2, 2, 2, 2),
        "class_ids": torch.tensor([[7, 2], [2, 2]]),
    }
    schedule = RebalanceSchedule(alpha=2, beta=3, margin=4, dice=5)
    with torch.no_grad():
        losses = RebalanceLearner(head, [], 2, channels, schedule).losses(batch)
        output = head([batch[name].permute(0, 3, 1, 2) for name in ("map-0", "map-1")], (8, 8))
    expected = {
        "cross_entropy": 3 * F.cross_entropy(output.logits, targets),
        "bce": 3 * binary_cross_entropy(output.logits, targets),
        "dice": 5 * soft_dice(output.logits, targets),
        "contrastive": 2 * contrastive(output.features, batch["coverage"], batch["class_ids"], 4),
    }
    torch.testing.assert_close(losses, expected)


def test_the_coarse_loss_reads_every_pixel_of_a_cell_and_no_other():
    pixel_ids = torch.arange(8 * 12).reshape(1, 8, 12)
    rng = np.random.default_rng(0)
    sampled = torch.cat([subsample_labels(pixel_ids, (2, 3), rng) for _ in range(200)])
    assert set(sampled[:, 1, 2].tolist()) == set(pixel_ids[0, 4:, 8:].flatten().tolist())
    assert subsample_labels(pixel_ids, (3, 5), rng).shape == (1, 3, 5)


@pytest.mark.parametrize("strength", [0, 0.5, 1])
def test_calibration_minimises_the_reweighted_cross_entropy(strength):
    torch.manual_seed(0)
    labels = torch.randint(3, (600,))
    logits = 2 * F.one_hot(labels) + torch.randn(600, 3) + torch.tensor([0, 1, -1])
    real = torch.tensor([0.9, 0.08, 0.02])
    weights = (real.double() / labels.bincount()) ** strength

    def loss(offsets):
        return float(F.cross_entropy(logits + torch.tensor([0, *offsets]), labels, weights))

    expected = [0, *minimize(loss, [0.0, 0.0], method="Nelder-Mead").x]
    assert fit_offsets(logits, labels, real, strength).tolist() == pytest.approx(expected, abs=0.01)


def test_calibration_leaves_a_class_without_pixels_alone():
    labels = torch.tensor([0, 2, 0, 2])
    offsets = fit_offsets(torch.zeros(4, 3), labels, torch.tensor([0.8, 0.1, 0.1]), 1)
    assert offsets.tolist() == pytest.approx([0, 0, np.log(1 / 8)], abs=1e-4)


def test_folded_offsets_shift_the_logits():
    classifier, features = nn.Conv2d(4, 3, 1), torch.rand(2, 4, 3, 3)
    offsets = torch.tensor([0.0, -1.5, 2.0])
    expected = classifier(features) + offsets[:, None, None]
    add_offsets_to_bias(classifier, offsets)
    torch.testing.assert_close(classifier(features), expected)
