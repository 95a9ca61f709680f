"""The `train` section's loss, sampling, augmentation and averaging, as a training uses them."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from surg.continual.batches import StepBatches
from surg.continual.protocol import SingleStep
from surg.continual.schedule import StepSchedule
from surg.errors import UserError
from surg.training.stored_features import FrozenEncoder
from tests.recipes.segment.toy_runs import interrupt_at, run_segment, segment_plan, toy_dataset


@pytest.fixture
def dataset():
    return toy_dataset()


def train(dataset, values, **runner_options):
    return run_segment(dataset, values, "train", **runner_options).entries["train"]


def test_the_loss_is_the_weighted_sum_of_its_terms(dataset):
    def first_losses(expression):
        curves = train(dataset, {"train.loss": expression}).manifest.curves
        return {name: points[0][1] for name, points in curves.items()}

    terms = first_losses("cross_entropy+dice+focal")
    expected = 2 * terms["loss/cross_entropy"] + 0.5 * terms["loss/dice"]
    assert first_losses("2*cross_entropy+0.5*dice")["loss"] == pytest.approx(expected)
    assert first_losses("3*focal") == pytest.approx({"loss": 3 * terms["loss/focal"]})


@pytest.mark.parametrize("expression", ["dise", "dice+", "dice*2", "-1*dice"])
def test_a_mistake_in_the_loss_is_refused(dataset, expression):
    with pytest.raises(UserError, match=r"train\.loss"):
        segment_plan(dataset, {"train.loss": expression})


def test_the_saved_head_is_the_average_even_after_a_resume(dataset, monkeypatch):
    def head(updates, average=0.0, **runner_options):
        values = {"train.decay": "constant", "train.max_updates": updates, "train.average": average}
        return load_file(train(dataset, values, **runner_options).path("head.safetensors"))

    monkeypatch.setenv("SURG_CHECKPOINT_SECONDS", "0.000001")
    with pytest.raises(KeyboardInterrupt):
        head(3, 0.5, report=interrupt_at("train", 2))
    reported = []
    averaged = head(3, 0.5, report=lambda label, done, total: reported.append(done))
    assert reported == [2, 3]
    first, second, third = (head(updates) for updates in (1, 2, 3))
    for name in ("classifier.weight", "norm.running_mean"):
        expected = (first[name] + 2 * second[name] + 4 * third[name]) / 7
        torch.testing.assert_close(averaged[name], expected)


def test_sampling_draws_a_class_by_its_frame_count_or_the_root_of_that():
    # 16 frames of class 1, 4 of class 2, 1 of class 3, which shows class 1 too, and 1 of none.
    present = np.eye(5, dtype=bool)[[1] * 15 + [2] * 4 + [3, 0]]
    present[-2, 1] = True
    frames = SimpleNamespace(present=present, rows=lambda split: np.arange(len(present)))
    step = SingleStep(new=(1, 2, 3, 4))
    weights = StepBatches(step, frames, StepSchedule(sampling="sqrt"), None).sample_weights()
    assert weights == pytest.approx(np.array([1] * 15 + [2] * 4 + [4, 1]) / 28)
    weights = StepBatches(step, frames, StepSchedule(sampling="balanced"), None).sample_weights()
    assert weights == pytest.approx(np.array([1] * 15 + [4] * 4 + [17, 1]) / 49)


@pytest.mark.parametrize(("flip", "warp"), [(True, 0), (False, 0.4), (True, 0.4)])
def test_stored_maps_move_with_their_frames(flip, warp):
    masks = np.zeros((8, 64, 96), np.uint8)
    masks[:, 12:40, 8:44] = 1
    frames = SimpleNamespace(
        size=(64, 96),
        rows=lambda split: np.arange(8),
        masks=lambda rows: masks[rows],
        images=lambda rows: np.stack([255 * masks[rows]] * 3, -1),
    )

    def shares(labels):
        """Return the share of foreground in each cell, which stands for features."""
        return F.avg_pool2d(torch.as_tensor(labels)[:, None].float(), 4)

    encoder = FrozenEncoder(pytest.fail, lambda rows: [shares(masks[rows]).half()])
    schedule = StepSchedule(flip=flip, warp=warp, colour=0.2)
    batches = StepBatches(SingleStep(new=(1,)), frames, schedule, encoder)
    images, labels = batches.augmented(batches.sample(np.arange(8), np.random.default_rng(0)))
    (moved,) = encoder(images)
    assert (moved - shares(masks)).abs().mean() > 0.1
    assert (moved - shares(labels)).abs().mean() < 0.015
