"""Tests finding the instruments that backgrounds still show, and ignoring them."""

import torch

from surg.data.store.dataset import IGNORE
from surg.rebalance.compose import Placements
from surg.rebalance.leftovers import find_leftovers, ignore_leftovers


def test_an_instrument_is_found_with_a_margin():
    logits = torch.zeros(2, 3, 30, 40)
    logits[:, 0] = 8
    logits[1, 2, 10:14, 20:25] = 7  # still background, but with a probability of only 0.73
    expected = torch.zeros(2, 30, 40, dtype=torch.bool)
    expected[1, 9:15, 19:26] = True
    assert torch.equal(find_leftovers(logits), expected)


def test_a_labelled_instrument_keeps_the_background_around_it():
    logits = torch.zeros(1, 2, 30, 40)
    logits[:, 0] = 8
    logits[0, 1, 10:14, 4:11] = logits[0, 1, 10:14, 20:25] = 9
    labels = torch.zeros(1, 60, 80, dtype=torch.uint8)
    labels[0, 20:28, 10:20] = 1  # a little smaller than the model takes the first one to be
    expected = torch.zeros(1, 30, 40, dtype=torch.bool)
    expected[0, 9:15, 19:26] = True
    assert torch.equal(find_leftovers(logits, labels), expected)


def test_an_unsure_model_leaves_most_of_the_background():
    logits = torch.zeros(1, 2, 30, 40)
    logits[0, 0] = torch.linspace(-1, 1, 40)
    assert 0.25 <= find_leftovers(logits).float().mean() <= 0.3


def test_leftovers_move_with_their_background_and_spare_the_pastes():
    leftovers = torch.zeros(2, 2, 4, dtype=torch.bool)
    leftovers[1, :, 0] = True
    same, flipped = torch.eye(2, 3), torch.eye(2, 3) * torch.tensor([[-1], [1]])
    unused = [torch.zeros(3)] * 4
    placements = Placements(torch.tensor([1, 1, 0]), torch.stack([same, flipped, same]), *unused)
    labels = torch.zeros(3, 4, 8, dtype=torch.uint8)
    labels[:, 0] = 2

    expected = labels.clone()
    expected[0, 1:, :2] = expected[1, 1:, -2:] = IGNORE
    assert torch.equal(ignore_leftovers(labels, leftovers, placements), expected)
