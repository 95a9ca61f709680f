import math

import pytest
import torch

from surg.training.losses import find_loss, loss_weights

# Three pixels of three classes. The last is ignored, and no pixel is of class 2.
PROBABILITIES = torch.tensor([[0.7, 0.2, 0.1], [0.5, 0.25, 0.25], [0.1, 0.1, 0.8]])
LOGITS = PROBABILITIES.log().T[None, :, None] + 3
LABELS = torch.tensor([[[0, 1, 255]]])

EXPECTED = {
    "cross_entropy": -(math.log(0.7) + math.log(0.25)) / 2,
    "focal": -(0.3**2 * math.log(0.7) + 0.75**2 * math.log(0.25)) / 2,
    # For each class, (2 × overlap + 1) / (predicted + true + 1).
    "dice": 1 - (2.4 / 3.2 + 1.5 / 2.45 + 1 / 1.35) / 3,
}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_loss_equals_its_formula(name):
    assert find_loss(name)()(LOGITS, LABELS).item() == pytest.approx(EXPECTED[name], rel=1e-5)


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize("label", [0, 255], ids=["certain and right", "all ignored"])
def test_nothing_to_learn_gives_no_loss_and_no_gradient(name, label):
    logits = torch.zeros(1, 3, 2, 2)
    logits[:, 0] = 200
    loss = find_loss(name)()(logits.requires_grad_(), torch.full((1, 2, 2), label))
    loss.backward()
    assert loss.item() == 0 and logits.grad.eq(0).all()


def test_a_sum_gives_each_terms_weight():
    weights = loss_weights("2 * focal + .5*dice+1e-2*cross_entropy+dice")
    assert weights == {"focal": 2, "dice": 1.5, "cross_entropy": 0.01}
