"""Tests ridge's arithmetic against a least-squares fit that shares no code with it."""

import copy

import numpy as np
import pytest
import torch

from surg.continual.methods.ridge import LOGIT_SCALE, Ridge, fit_step
from surg.continual.protocol import plan_steps
from surg.data.store.dataset import IGNORE
from surg.models.decoders.mlp import MLPDecoder
from surg.models.network import DecoderSpec
from surg.training.learner import TrainingContext
from tests.continual.test_protocol import restricted_to_step
from tests.continual.toys import CLASSES, SIZE, SPLITS

PATCH = 4
GRID = (SIZE[0] // PATCH, SIZE[1] // PATCH)
FEATURES = 300  # more than one block of a Gram matrix


@pytest.fixture(scope="module")
def maps(frames):
    """Return two maps of each frame: its patches' colours, and noise."""
    images = torch.from_numpy(frames.images(np.arange(len(SPLITS)))).permute(0, 3, 1, 2)
    colours = torch.nn.functional.avg_pool2d(images / 64 - 2, PATCH)
    noise = torch.randn(len(SPLITS), 5, *GRID, generator=torch.Generator().manual_seed(0))
    return [colours.half(), noise.half()]


def fit(frames, maps, steps, restrict=False, **options):
    """Return the head after each step."""
    torch.manual_seed(0)
    spec = DecoderSpec(
        name="mlp", in_channels=[3, 5], strides=[PATCH] * 2, channels=FEATURES, class_count=1
    )
    head = MLPDecoder(spec)
    sums = {}
    heads = []
    for step in steps:
        sums = fit_step(
            head,
            sums,
            config=Ridge.Config(**options),
            step=step,
            frames=restricted_to_step(frames, step) if restrict else frames,
            stored_maps=lambda rows: [feature_map[rows] for feature_map in maps],
            context=TrainingContext(seed=0),
        )
        heads.append(copy.deepcopy(head))
    return heads


def coefficients(head):
    """Return the regression's solution, as (features + 1) × channels."""
    classifier = head.classifier
    solution = torch.cat([classifier.weight.flatten(1).T, classifier.bias[None]])
    return solution.detach().double().numpy() / LOGIT_SCALE


def joint_fit(frames, maps, steps, hidden, penalty, balance, teachers=None):
    """Solve one least-squares problem over every patch of every step, in float64."""
    channels = steps[-1].channels
    projection = hidden.weight.detach().double().numpy()
    offset = hidden.bias.detach().double().numpy()
    inputs, pixel_counts = [], []
    for number, step in enumerate(steps):
        for row in np.flatnonzero(frames.split == "train"):
            (mask,) = frames.masks(np.array([row]))
            if not np.isin(mask, step.new).any():
                continue
            for y, x in np.ndindex(GRID):
                vector = np.concatenate([part[row, :, y, x].double().numpy() for part in maps])
                features = np.append(np.maximum(projection @ vector + offset, 0), 1)
                patch = mask[PATCH * y : PATCH * (y + 1), PATCH * x : PATCH * (x + 1)]
                counts = [(patch == each).sum() * (each in step.new) for each in channels]
                rest = np.argmax(features @ teachers[number - 1]) if teachers and number else 0
                counts[rest] = (patch != IGNORE).sum() - sum(counts)
                inputs.append(features)
                pixel_counts.append(counts)

    pixels = np.sum(pixel_counts, 1)
    targets = np.array(pixel_counts) / pixels[:, None]
    classes = targets.argmax(1)
    weights = pixels / np.bincount(classes, pixels)[classes] ** balance
    scale = np.sqrt(weights / weights.sum())[:, None]
    shrinkage = np.sqrt(penalty) * np.eye(FEATURES, FEATURES + 1)
    left = np.vstack([scale * np.array(inputs), shrinkage])
    right = np.vstack([scale * targets, np.zeros((FEATURES, len(channels)))])
    return np.linalg.lstsq(left, right)[0]


@pytest.mark.parametrize(("task", "balance"), [("2-1", 0.5), ("1-3", 1.0), ("4-1", 0.0)])
def test_without_pseudo_labels_the_steps_equal_one_joint_fit(frames, maps, task, balance):
    steps = plan_steps(CLASSES, task, CLASSES[:0:-1])
    options = {"penalty": 0.02, "balance": balance}
    *_, head = fit(frames, maps, steps, pseudo_labels=False, background=1, **options)
    expected = joint_fit(frames, maps, steps, head.hidden, **options)
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(coefficients(head), expected, atol=1e-4)


def test_the_previous_model_labels_old_classes(frames, maps):
    steps = plan_steps(CLASSES, "2-1", None)
    options = {"penalty": 0.02, "balance": 0.5}
    heads = fit(frames, maps, steps, background=1, **options)
    teachers = [coefficients(head) for head in heads]
    hidden = heads[-1].hidden
    expected = joint_fit(frames, maps, steps, hidden, teachers=teachers, **options)
    np.testing.assert_allclose(teachers[-1], expected, atol=1e-4)
    assert np.abs(expected - joint_fit(frames, maps, steps, hidden, **options)).max() > 0.01


def test_sampled_background_counts_for_all_of_it(frames, maps):
    steps = plan_steps(CLASSES, "2-1", None)
    options = {"penalty": 1e6, "balance": 0.0}  # leaves only the bias, which is the class shares
    *_, head = fit(frames, maps, steps, pseudo_labels=False, background=0.3, **options)
    expected = joint_fit(frames, maps, steps, head.hidden, **options)
    assert coefficients(head)[-1] == pytest.approx(expected[-1], rel=0.1)
    assert coefficients(head)[-1] != pytest.approx(expected[-1], rel=1e-4)


def test_the_order_of_the_steps_does_not_matter_without_pseudo_labels(frames, maps):
    forwards, backwards = (
        coefficients(fit(frames, maps, plan_steps(CLASSES, "1-1", order), pseudo_labels=False)[-1])
        for order in (CLASSES[1:], CLASSES[:0:-1])
    )
    np.testing.assert_allclose(forwards, backwards[:, [0, 4, 3, 2, 1]], atol=1e-4)


def test_a_step_sees_no_other_label_and_no_other_frame(frames, maps):
    steps = plan_steps(CLASSES, "2-1", None)
    restricted = fit(frames, maps, steps, restrict=True)[-1]
    assert np.array_equal(coefficients(restricted), coefficients(fit(frames, maps, steps)[-1]))
