import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from surg.training.features import FeatureCache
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
        return {
            "error": (self.model(batch["x"]).flatten() - batch["x"].sum((1, 2, 3))).abs().mean()
        }


def same_weights(first, second):
    return all(torch.equal(a, b) for a, b in zip(first.values(), second.values(), strict=True))


def test_it_takes_the_steps_of_a_plain_torch_loop():
    schedule = Schedule(optimizer="sgd", decay="poly", lr=0.05, batch_size=4, epochs=2)
    fit(ours := Regression(noise=False), schedule, TrainingContext(seed=3))
    plain = Regression(noise=False)
    optimizer = torch.optim.SGD(plain.parameters(), 0.05, 0.9, weight_decay=1e-4, nesterov=True)
    scheduler = torch.optim.lr_scheduler.PolynomialLR(optimizer, total_iters=10, power=0.9)
    for update in range(10):
        optimizer.zero_grad()
        plain.losses({"x": plain.inputs[batch_indices(3, update, 4, 20)]})["error"].backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize("damaged", [0, 20, -9])
def test_a_resumed_training_ends_with_the_same_weights(tmp_path, monkeypatch, optimizer, damaged):
    monkeypatch.setenv("SURG_CHECKPOINT_SECONDS", "0.000001")
    schedule, path = Schedule(optimizer=optimizer, batch_size=4, epochs=4), tmp_path / "checkpoint"
    curves = fit(whole := Regression(), schedule, TrainingContext(seed=1))

    def interrupt(label, done, total):
        if done == 7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(Regression(), schedule, TrainingContext(seed=1, checkpoint=path, report=interrupt))
    if damaged:
        content = bytearray(path.read_bytes())
        content[damaged] ^= 1  # in the header, or in a tensor
        path.write_bytes(content)
    reports = []
    context = TrainingContext(
        seed=1, checkpoint=path, report=lambda _, done, total: reports.append(done)
    )
    assert fit(resumed := Regression(), schedule, context) == curves
    assert reports[0] == (0 if damaged else 7)
    assert same_weights(resumed.state_dict(), whole.state_dict())


def test_the_best_epoch_is_kept():
    class Peaks(Regression):
        keep_best = True

        def validate(self):
            seen.append({name: value.clone() for name, value in self.state_dict().items()})
            return [1.0, 5.0, 2.0][len(seen) - 1]

    seen = []
    fit(learner := Peaks(), Schedule(batch_size=4, epochs=3), TrainingContext(seed=0))
    assert same_weights(learner.state_dict(), seen[1])
    assert not same_weights(learner.state_dict(), seen[2])


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(0, 99), st.integers(2, 9), st.integers(1, 30))
def test_batches_visit_every_sample_equally_often(seed, batch_size, count):
    drawn = np.concatenate([batch_indices(seed, at, batch_size, count) for at in range(count)])
    assert np.bincount(drawn).tolist() == [batch_size] * count


@settings(derandomize=True, max_examples=20, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.integers(0, 3000), st.lists(st.lists(st.integers(0, 9), max_size=12), max_size=4))
def test_features_stay_within_their_budget_and_come_back_unchanged(budget, stages):
    def chunk(key):
        maps = torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(key))
        return (maps.bfloat16().contiguous(memory_format=torch.channels_last), maps.argmax(1))

    cache = FeatureCache(budget)
    for keys in stages:
        cache.begin_stage()
        computed = []
        for key in keys:
            found = cache.get(key, lambda key=key, log=computed: log.append(key) or chunk(key))
            for ours, fresh in zip(found, chunk(key), strict=True):
                assert torch.equal(ours, fresh) and ours.stride() == fresh.stride()
            assert cache.resident_bytes <= budget
        assert len(computed) == len(set(computed))
