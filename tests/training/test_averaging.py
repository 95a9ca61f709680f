import numpy as np
import pytest
import torch
from torch import nn

from surg.training.averaging import WeightAverage


def test_the_average_weighs_each_update_by_its_age_and_forgets_the_start():
    model = nn.BatchNorm2d(1)
    average = WeightAverage(model, decay=0.5)
    values = [3.0, -1.0, 8.0]
    for value in values:
        model.weight.data.fill_(value)
        model.running_mean.fill_(2 * value)
        model.num_batches_tracked += 1
        average.update()
    average.copy_to_model()
    expected = np.average(values, weights=[0.25, 0.5, 1])
    assert model.weight.item() == pytest.approx(expected)
    assert model.running_mean.item() == pytest.approx(2 * expected)
    assert torch.equal(model.num_batches_tracked, torch.tensor(3))
