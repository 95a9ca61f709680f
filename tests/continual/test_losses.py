"""Compares each method's losses with their formulas, written out pixel by pixel in NumPy."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.special import expit, softmax
from scipy.stats import entropy

from surg.continual.methods.mbs import orthogonality_loss
from surg.continual.methods.plop import histogram_medians, pseudo_label_loss
from surg.continual.pod import HALVES, QUARTERS, strip_pool
from surg.models.network import Output
from tests.continual.toys import toy_plan, wave

# Task 2-2: three old channels, and two new ones.
OLD, ALL, SIZE = 3, 5, (8, 12)
LABELS = np.resize([0, 0, 3, 0, 4, 255, 0], (2, *SIZE))
PIXELS = list(np.ndindex(LABELS.shape))


def fake_output(channels, a):
    """Return four stages, an ASPP output, features and logits, filled by `wave`."""
    shapes = [
        (4, 8, 12),
        (3, 8, 4),
        (2, 4, 4),
        (3, 14, 14),
        (2, 4, 8),
        (6, *SIZE),
        (channels, *SIZE),
    ]
    maps = [wave((2, *shape), a + n / 7).float() for n, shape in enumerate(shapes)]
    return Output(maps[:4], maps[4], maps[5], maps[6], SIZE)


STUDENT, TEACHER = fake_output(ALL, 0.7), fake_output(OLD, 1.3)
# The student's and the teacher's logits, and then their probabilities, with channels last.
Z, T = (output.logits.double().numpy().transpose(0, 2, 3, 1) for output in (STUDENT, TEACHER))
P, Q = softmax(Z, -1), softmax(T, -1)


@pytest.fixture
def method(trainer, monkeypatch):
    # The fake outputs come from no backbone, so their stages are taken as they are.
    monkeypatch.setattr("surg.continual.pod.find_final_activations", lambda backbone: [None] * 4)
    return lambda name: trainer.learner(toy_plan(name, task="2-2")).method


def assert_losses(method, expected, labels=LABELS):
    terms = method.losses(STUDENT, TEACHER, torch.from_numpy(labels))
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(expected, rel=1e-5)


def cross_entropy(labels=LABELS):
    return np.mean([-math.log(P[pixel][labels[pixel]]) for pixel in PIXELS if labels[pixel] != 255])


def distillation(temperature=lambda pixel: 1):
    terms = []
    for pixel in PIXELS:
        target = softmax(T[pixel] / temperature(pixel))
        predicted = softmax(Z[pixel][:OLD] / temperature(pixel))
        terms.append(-target @ np.log(predicted) / OLD)
    return np.mean(terms)


def unbiased_cross_entropy():
    labelled = [pixel for pixel in PIXELS if LABELS[pixel] != 255]
    right = [
        P[pixel][LABELS[pixel]] if LABELS[pixel] else P[pixel][:OLD].sum() for pixel in labelled
    ]
    return -np.log(right).sum() / len(PIXELS)


def unbiased_distillation():
    merged = np.stack([P[..., 0] + P[..., OLD:].sum(-1), P[..., 1], P[..., 2]], -1)
    return -(Q * np.log(merged)).sum(-1).mean() / OLD


def cell_strips(maps, row_edges, column_edges):
    """Return the row means and column means of each cell of a grid."""
    cells = itertools.product(itertools.pairwise(row_edges), itertools.pairwise(column_edges))
    parts = [maps[..., top:bottom, left:right] for (top, bottom), (left, right) in cells]
    return np.concatenate(
        [p.mean(axis).reshape(len(maps), -1) for p in parts for axis in (2, 3)], 1
    )


def squared_maps():
    """Return the student's and the teacher's squares of each map that POD compares."""
    logits = STUDENT.coarse_logits[:, :OLD].clone()
    logits[:, 0] += STUDENT.coarse_logits[:, 3] + STUDENT.coarse_logits[:, 4]
    student = [*STUDENT.stages, STUDENT.context, logits]
    teacher = [*TEACHER.stages, TEACHER.context, TEACHER.coarse_logits]
    return [(a.double() ** 2, b.double() ** 2) for a, b in zip(student, teacher, strict=True)]


def distance(student, teacher):
    return np.mean([np.linalg.norm(np.ravel(a - b)) for a, b in zip(student, teacher, strict=True)])


def pod_loss(distances):
    return (
        math.sqrt(ALL / 2) * (0.01 * sum(distances[:-1]) + 0.0005 * distances[-1]) / len(distances)
    )


def test_ft(method):
    assert_losses(method("ft"), {"cross_entropy": cross_entropy()})


def test_lwf(method):
    assert_losses(
        method("lwf"), {"cross_entropy": cross_entropy(), "distillation": 100 * distillation()}
    )


def test_ilt(method):
    feature_loss = np.mean(np.square((STUDENT.stages[3] - TEACHER.stages[3]).numpy()))
    expected = {"cross_entropy": cross_entropy(), "distillation": 100 * distillation()}
    assert_losses(method("ilt"), expected | {"features": 100 * feature_loss})


def test_lwf_mc(method):
    def binary(logits, targets):
        return -(targets * np.log(expit(logits)) + (1 - targets) * np.log(expit(-logits))).sum()

    labelled = [
        binary(Z[pixel], np.eye(ALL)[LABELS[pixel]]) for pixel in PIXELS if LABELS[pixel] != 255
    ]
    distilled = [binary(Z[pixel][:OLD], expit(T[pixel])) for pixel in PIXELS]
    expected = {"binary_cross_entropy": np.mean(labelled), "distillation": 10 * np.mean(distilled)}
    assert_losses(method("lwf_mc"), expected)


@pytest.mark.parametrize("name", ["mib", "ewf", "nest"])
def test_mib_and_the_methods_that_wrap_it(method, name):
    assert_losses(
        method(name),
        {"cross_entropy": unbiased_cross_entropy(), "distillation": 10 * unbiased_distillation()},
    )


def test_plop(method):
    plop, thresholds = method("plop"), [0.1, 0.15, 0.2]
    plop.thresholds.copy_(torch.tensor(thresholds))
    entropies = entropy(Q, axis=-1) / (OLD * math.log(OLD) * math.log(ALL))
    targets = LABELS.copy()
    for pixel in PIXELS:
        if LABELS[pixel] == 0:
            targets[pixel] = (
                Q[pixel].argmax() if entropies[pixel] < thresholds[Q[pixel].argmax()] else 255
            )
    accepted = [np.mean(targets[image][LABELS[image] == 0] != 255) for image in range(2)]
    assert all(0.2 < share < 0.8 for share in accepted)
    terms = [
        -accepted[pixel[0]] * math.log(P[pixel][targets[pixel]])
        for pixel in PIXELS
        if targets[pixel] != 255
    ]

    def pooled(maps):
        edges = [[np.linspace(0, side, n + 1).round().astype(int) for side in maps.shape[2:]]
                 for n in (1, 2, 4)]  # fmt: skip
        return np.concatenate([cell_strips(maps.numpy(), *grid) for grid in edges], 1)

    pod = pod_loss([distance(pooled(a), pooled(b)) for a, b in squared_maps()])
    assert_losses(plop, {"cross_entropy": sum(terms) / len(PIXELS), "local_pod": pod})


def test_rcil(method):
    def spatial(maps, window):
        return F.avg_pool2d(maps, window, stride=1, padding=window // 2).numpy()

    def channel(maps):
        return F.avg_pool2d(maps.transpose(1, 3), (1, 3), stride=1, padding=(0, 1)).numpy()

    spatials = [
        np.mean([distance(spatial(a, window), spatial(b, window)) for window in range(4, 25, 4)])
        for a, b in squared_maps()
    ]
    channels = [distance(channel(a), channel(b)) for a, b in squared_maps()[:-1]]
    expected = {
        "cross_entropy": unbiased_cross_entropy(),
        "distillation": 100 * unbiased_distillation(),
    }
    assert_losses(
        method("rcil"), expected | {"spatial": pod_loss(spatials), "channel": pod_loss(channels)}
    )


def test_cat_sd(method):
    labels = LABELS.copy()
    labels[1, :3] = 2  # replayed
    difference = (STUDENT.stages[3] - TEACHER.stages[3]).numpy()
    grids = ([0, 7, 14], [0, 4, 7, 10, 14], [0, 3, 11, 14])
    pooled = np.concatenate([cell_strips(difference, edges, edges) for edges in grids], 1)
    expected = {
        "cross_entropy": cross_entropy(labels),
        "distillation": 100 * distillation(lambda pixel: 3 if labels[pixel] == 2 else 4),
        "features": 50 * (np.mean(difference**2) + np.mean(pooled**2)),
    }
    assert_losses(method("cat_sd"), expected, labels)


def test_mbs(method):
    mbs = method("mbs")
    rows = wave((ALL, 8), 2.1).float()
    mbs.lesson.student.head.classifier.weight.data = rows[..., None, None]
    errors = (STUDENT.features - TEACHER.features).square().mean(1).numpy()
    targets, feature_errors, distilled = LABELS.copy(), [], []
    for pixel in PIXELS:
        q, target = Q[pixel], np.append(Q[pixel], [0, 0])
        if LABELS[pixel] == 0 and q.argmax() > 0 and q.max() >= 0.7:
            targets[pixel] = q.argmax()
            feature_errors.append(errors[pixel])
        elif LABELS[pixel] == 0 and q[0] < 0.5:
            targets[pixel] = 255
        elif LABELS[pixel] == 0:
            feature_errors.append(q[0] * errors[pixel])
        elif LABELS[pixel] != 255:
            target[0], target[LABELS[pixel]] = 0, q[0]
        distilled.append(-target @ np.log(P[pixel]) / ALL)
    assert set(targets[LABELS == 0]) == {0, 1, 2, 255}
    pairs = [(new, other) for new in (3, 4) for other in range(ALL) if other != new]
    cosines = [abs(F.cosine_similarity(rows[a], rows[b], 0).item()) for a, b in pairs]
    expected = {
        "cross_entropy": cross_entropy(targets),
        "features": np.mean(feature_errors),
        "distillation": 25 * np.mean(distilled),
        "orthogonality": 2 / ALL * np.mean(cosines),
    }
    assert_losses(mbs, expected)


def test_the_orthogonality_loss_moves_only_the_new_rows():
    weight = wave((5, 8, 1, 1), 2.1).requires_grad_()
    orthogonality_loss(weight, 3).backward()
    assert weight.grad.flatten(1).any(1).tolist() == [False] * 3 + [True] * 2


def test_an_image_without_background_leaves_the_others_loss_alone():
    labels, confident = torch.zeros(2, *SIZE, dtype=torch.long), torch.ones(2, *SIZE, dtype=bool)
    pseudo_labels = labels.clone()
    labels[1] = 3
    loss = pseudo_label_loss(STUDENT.logits, labels, pseudo_labels, confident)
    assert loss.item() == pytest.approx(-np.log(P[0, ..., 0]).mean() / 2, rel=1e-5)


def test_histogram_medians_accumulate_counts():
    counts = torch.tensor([[0, 8, 0, 0], [6, 0, 1, 1], [1, 1, 1, 5], [0, 0, 0, 0]])
    assert histogram_medians(counts).tolist() == pytest.approx([0.375, 1 / 6, 0.8, 0])


@pytest.mark.parametrize("size", [(7, 13), (13, 7), (2, 3), (1, 1)])
def test_strip_pooling_covers_every_pixel(size):
    maps = torch.zeros(1, 1, *size, requires_grad=True)
    pooled = strip_pool(maps, (HALVES, QUARTERS))
    pooled.sum().backward()
    assert pooled.isfinite().all()
    assert (maps.grad > 0).all()
