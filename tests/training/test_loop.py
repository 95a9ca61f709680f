import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from surg.training.learner import Learner, TrainingContext
from surg.training.loop import fit
from surg.training.schedule import Schedule, batch_indices


class Regression(Learner):
    sample_count = 20

    def __init__(self, noise=True):
        super().__init__()
        torch.manual_seed(0)
        layers = [
            nn.Conv2d(3, 4, 3),
            nn.BatchNorm2d(4),
            nn.Dropout(0.5 * noise),
            nn.Conv2d(4, 1, 2),
        ]
        self.model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        self.inputs, self.noise = torch.randn(self.sample_count, 3, 4, 4), noise

    def batch(self, indices, rng):
        return {"x": self.inputs[indices] + self.noise * rng.random()}

    def losses(self, batch):
        predictions = self.model(batch["x"]).flatten()
        targets = batch["x"].sum((1, 2, 3))
        return {"error": (predictions - targets).abs().mean()}


def same_weights(first, second):
    return all(torch.equal(a, b) for a, b in zip(first.values(), second.values(), strict=True))


def test_fit_matches_a_plain_torch_loop():
    schedule = Schedule(optimizer="sgd", decay="poly", lr=0.05, batch_size=4, epochs=2)
    ours = Regression(noise=False)
    fit(ours, schedule, TrainingContext(seed=3))
    plain = Regression(noise=False)
    optimizer = torch.optim.SGD(plain.parameters(), 0.05, 0.9, weight_decay=1e-4, nesterov=True)
    scheduler = torch.optim.lr_scheduler.PolynomialLR(optimizer, total_iters=10, power=0.9)
    for update in range(10):
        optimizer.zero_grad()
        indices = batch_indices(seed=3, update=update, batch_size=4, sample_count=20)
        plain.losses({"x": plain.inputs[indices]})["error"].backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize("damaged_byte", [0, 20, -9])  # 0 leaves the file intact
def test_a_resumed_training_ends_with_the_same_weights(
    tmp_path, monkeypatch, optimizer, damaged_byte
):
    monkeypatch.setenv("SURG_CHECKPOINT_SECONDS", "0.000001")
    schedule, path = Schedule(optimizer=optimizer, batch_size=4, epochs=4), tmp_path / "checkpoint"
    uninterrupted = Regression()
    curves = fit(uninterrupted, schedule, TrainingContext(seed=1))

    def interrupt(label, done, total):
        if done == 7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(Regression(), schedule, TrainingContext(seed=1, checkpoint=path, report=interrupt))
    if damaged_byte:
        content = bytearray(path.read_bytes())
        content[damaged_byte] ^= 1  # in the header, or in a tensor
        path.write_bytes(content)
    reports = []
    context = TrainingContext(
        seed=1, checkpoint=path, report=lambda _, done, total: reports.append(done)
    )
    resumed = Regression()
    assert fit(resumed, schedule, context) == curves
    assert reports[0] == (0 if damaged_byte else 7)
    assert same_weights(resumed.state_dict(), uninterrupted.state_dict())


def test_the_best_epoch_is_kept():
    class BestInSecondEpoch(Regression):
        keep_best = True

        def validate(self):
            weights_by_epoch.append(
                {name: value.clone() for name, value in self.state_dict().items()}
            )
            return [1.0, 5.0, 2.0][len(weights_by_epoch) - 1]

    weights_by_epoch = []
    learner = BestInSecondEpoch()
    fit(learner, Schedule(batch_size=4, epochs=3), TrainingContext(seed=0))
    assert same_weights(learner.state_dict(), weights_by_epoch[1])
    assert not same_weights(learner.state_dict(), weights_by_epoch[2])


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(0, 99), st.integers(2, 9), st.integers(1, 30))
def test_batches_visit_every_sample_equally_often(seed, batch_size, count):
    indices = np.concatenate(
        [batch_indices(seed, update, batch_size, count) for update in range(count)]
    )
    assert np.bincount(indices).tolist() == [batch_size] * count
