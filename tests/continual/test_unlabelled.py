"""Tests training and scoring on sources that show a class without labelling it."""

import copy

import numpy as np
import pytest
import torch

from surg.continual.losses import merge_unlabelled_into_background, one_hot
from surg.continual.methods.nest import RowTuner
from surg.continual.scoring import score_split
from surg.training.losses.cross_entropy import cross_entropy
from tests.continual.toys import TRAINED_METHODS, toy_plan, wave


def with_unlabelled_class(frames, videos, class_id):
    frames = copy.copy(frames)
    frames.unlabelled = frames.unlabelled.copy()
    frames.unlabelled[videos, class_id] = True
    return frames


def test_the_probability_of_an_unlabelled_class_goes_to_background():
    logits = wave((2, 4, 3, 5), 0.7)
    unlabelled = torch.tensor([[0, 1, 0, 1], [0, 0, 0, 0]], dtype=torch.bool)
    expected = logits.softmax(1)
    expected[0, 0] += expected[0, 1] + expected[0, 3]
    expected[0, [1, 3]] = 0
    torch.testing.assert_close(
        merge_unlabelled_into_background(logits, unlabelled).softmax(1), expected
    )


def test_predicting_an_unlabelled_class_on_background_costs_nothing():
    logits, labels = torch.tensor([0.0, 30, 0]).view(1, 3, 1, 1), torch.zeros(1, 1, 1).long()
    merged = merge_unlabelled_into_background(logits, torch.tensor([[False, True, False]]))
    assert cross_entropy(logits, labels) == pytest.approx(30)
    assert cross_entropy(merged, labels) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("method", TRAINED_METHODS)
def test_an_unlabelled_class_changes_every_methods_loss_but_not_its_scale(
    trainer, monkeypatch, method
):
    def total_loss():
        learner = trainer.learner(toy_plan(method, task="2-2")).eval()
        batch = learner.batch(np.arange(2), np.random.default_rng(0))
        batch["labels"][batch["labels"] == 4] = 0
        return sum(learner.losses(batch).values()).item()

    all_labelled = total_loss()
    monkeypatch.setattr(trainer, "frames", with_unlabelled_class(trainer.frames, slice(None), 4))
    merged = total_loss()
    assert merged != all_labelled
    assert merged < 2 * all_labelled


def test_nests_tuning_does_not_penalise_an_unlabelled_class(trainer, monkeypatch):
    def loss_on_background():
        context = trainer.learner(toy_plan("mib", task="2-2")).method.lesson
        tuner = RowTuner(context, torch.ones(2, 3, 8))
        tuner.new_bias.data = torch.tensor([-50.0, 50.0])
        batch = tuner.batch(np.arange(2), None)
        batch["labels"].zero_()
        return tuner.losses(batch)["cross_entropy"].item()

    assert loss_on_background() > 30
    monkeypatch.setattr(trainer, "frames", with_unlabelled_class(trainer.frames, slice(None), 4))
    assert loss_on_background() == pytest.approx(0, abs=1e-5)


def test_old_classes_are_not_merged_since_distillation_must_see_them(trainer, monkeypatch):
    plan = toy_plan("mib")[:2]
    trainer.train(plan[:1])
    monkeypatch.setattr(trainer, "frames", with_unlabelled_class(trainer.frames, slice(None), 1))
    assert "unlabelled" not in trainer.learner(plan).batch(np.arange(2), np.random.default_rng(0))


def fake_predictor(frames, channel_of_class):
    """Return a predictor that gives each pixel the channel listed for its true class."""

    def predict(rows):
        channels = torch.tensor([*channel_of_class, *[0] * 251])[frames.masks(rows).astype(int)]
        return one_hot(channels, max(channel_of_class) + 1).float()

    return predict


def test_future_classes_score_as_background_and_channels_follow_the_order(frames):
    metrics = score_split(
        fake_predictor(frames, [0, 2, 0, 1, 0]), frames, "val", (0, 3, 1), 1
    ).metrics
    ious = {name: value for name, value in metrics.items() if "/iou/" in name}
    assert ious == {f"val/iou/{name}": 100 for name in ("background", "clipper", "grasper")}


def test_an_unlabelled_class_is_neither_right_nor_wrong_in_that_video(frames):
    # Of the two validation videos, the first shows a grasper, and the second a clipper.
    first, second = frames.video[frames.rows("val")]
    all_clippers = fake_predictor(frames, [0, 3, 2, 3, 4])

    def scored(frames):
        return score_split(all_clippers, frames, "val", range(5), 2)

    assert scored(frames).metrics["val/iou/clipper"] == 50
    assert scored(with_unlabelled_class(frames, second, 1)).metrics["val/iou/clipper"] == 50
    merged = scored(with_unlabelled_class(frames, first, 3))
    assert merged.metrics["val/iou/clipper"] == 100
    assert merged.confusion[0, 1].tolist() == [12 * 16, 0, 0, 0, 0]  # the grasper is still missed
    assert merged.confusion.sum() == scored(frames).confusion.sum()
