"""Tests which classes, frames and labels each step may use."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from surg.continual.protocol import Step, plan_steps
from surg.continual.trainer import train_step
from surg.data.store.dataset import IGNORE
from surg.errors import UserError
from tests.continual.toys import CLASSES, TRAINED_METHODS, ToyTrainer, toy_plan, weights_of


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.integers(1, 13), st.integers(1, 5), st.integers(0, 5), st.integers(0, 2), st.data())
def test_any_task_and_order_introduces_each_class_once(
    base, increment, later_steps, left_out, data
):
    count = base + increment * later_steps
    names = ["background", *(f"class {n}" for n in range(1, count + left_out + 1))]
    order = data.draw(st.permutations(range(1, len(names))))[:count]
    steps = plan_steps(names, f"{base}-{increment}", [names[n].upper() for n in order])
    assert [len(step.new) for step in steps] == [base] + [increment] * later_steps
    learned = []
    for step in steps:
        assert list(step.old) == learned
        learned += step.new
        labels = step.training_labels(np.array([*range(len(names)), IGNORE], np.uint8))
        expected = [1 + order.index(n) if n in step.new else 0 for n in range(len(names))]
        assert labels.tolist() == [*expected, IGNORE]
    assert learned == order


def test_the_default_task_learns_half_and_then_one_by_one():
    assert [step.new for step in plan_steps([*CLASSES, "x"], None, None)] == [(1, 2, 3), (4,), (5,)]


@pytest.mark.parametrize(
    ("task", "order", "message"),
    [
        ("2", None, "data.task: '2' is not of the form x-y"),
        ("0-1", None, "data.task: '0-1' is not of the form x-y"),
        ("1-2", None, "data.task: 1-2 does not fit the 4 instrument classes"),
        ("5-1", None, "data.task: 5-1 does not fit"),
        ("1-1", ["hook", "hok"], "data.class_order: 'hok' .* Did you mean 'hook'"),
        ("1-1", ["hook", "background"], "data.class_order: 'background' is not an instrument"),
        ("1-1", ["hook", "Hook"], "data.class_order lists hook more than once"),
    ],
)
def test_mistakes_name_the_key(task, order, message):
    with pytest.raises(UserError, match=message):
        plan_steps(CLASSES, task, order)


def test_a_step_trains_on_the_training_frames_that_show_its_classes(frames):
    rows = np.arange(len(frames.split))
    expected = [n for n in rows if frames.split[n] == "train" and 4 in frames.masks(rows)[n]]
    assert Step(old=(1, 2, 3), new=(4,)).training_rows(frames).tolist() == expected
    assert 0 < len(expected) < 8


def test_a_class_without_training_frames_is_named(frames):
    frames = copy.copy(frames)
    frames.present = frames.present.copy()
    frames.present[frames.rows("train"), 4] = False
    with pytest.raises(UserError, match="No training frame shows bipolar"):
        Step(old=(1, 2), new=(3, 4)).training_rows(frames)


def test_balanced_sampling_gives_a_rare_class_its_share(frames):
    frames = copy.copy(frames)
    frames.present = np.zeros_like(frames.present)
    frames.present[:7, 1] = frames.present[7, 2] = True
    learner = ToyTrainer(frames).learner(toy_plan("ft", base={"sampling": "balanced"})[:1])
    assert learner.sample_weights == pytest.approx([1 / 14] * 7 + [1 / 2])


def restricted_to_step(frames, step):
    """Return frames that hide other steps' labels, and fail if another step's frame is read."""
    restricted, allowed = copy.copy(frames), set(step.training_rows(frames))
    assert allowed <= set(np.flatnonzero(frames.split == "train"))

    def images(rows):
        assert set(rows) <= allowed
        return frames.images(rows)

    def masks(rows):
        assert set(rows) <= allowed
        return frames.masks(rows) * np.isin(frames.masks(rows), (*step.new, IGNORE))

    restricted.images, restricted.masks = images, masks
    restricted.present = frames.present & np.isin(np.arange(len(CLASSES)), step.new)
    return restricted


@pytest.mark.parametrize(
    ("method", "options"), [*((name, {}) for name in TRAINED_METHODS), ("cat_sd", {"replay": 2})]
)
def test_training_sees_no_other_label_and_no_other_frame(trainer, monkeypatch, method, options):
    plan = toy_plan(method, options)
    for stages in (plan[:1], plan[:2]):
        unrestricted = trainer.train(stages)
        with monkeypatch.context() as patch:
            patch.setattr(
                trainer, "frames", restricted_to_step(trainer.frames, stages[-1].stage.step)
            )
            restricted = train_step(trainer.learner(stages))
        assert torch.equal(weights_of(restricted.model), weights_of(unrestricted.model))
        torch.testing.assert_close(restricted.carried, unrestricted.carried, rtol=0, atol=0)
