"""Each method's weighted terms, against the formulas written out pixel by pixel in NumPy."""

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
from surg.models.deeplab import Output
from tests.continual.toys import toy_plan, wave

# Task 2-2: three old channels, and two new ones.
OLD, ALL, SIDE = 3, 5, (8, 12)
LABELS = np.resize([0, 0, 3, 0, 4, 255, 0], (2, *SIDE))
PIXELS = list(np.ndindex(LABELS.shape))


def fake_output(channels, a):
    shapes = [
        (4, 8, 12),
        (3, 8, 4),
        (2, 4, 4),
        (3, 14, 14),
        (2, 4, 8),
        (6, *SIDE),
        (channels, *SIDE),
    ]
    maps = [wave((2, *shape), a + n / 7).float() for n, shape in enumerate(shapes)]
    return Output(maps[:4], maps[4], maps[5], maps[6], SIDE)


STUDENT, TEACHER = fake_output(ALL, 0.7), fake_output(OLD, 1.3)
Z, T = (output.logits.double().numpy().transpose(0, 2, 3, 1) for output in (STUDENT, TEACHER))
P, Q = softmax(Z, -1), softmax(T, -1)


@pytest.fixture
def method(trainer, monkeypatch):
    # The fake outputs come from no backbone, so their stages are taken as they are.
    monkeypatch.setattr("surg.continual.pod.find_final_activations", lambda backbone: [None] * 4)
    return lambda name: trainer.learner(toy_plan(name, task="2-2")).method


def check(method, expected, labels=LABELS):
    terms = method.losses(STUDENT, TEACHER, torch.from_numpy(labels))
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(expected, rel=1e-5)


def cross_entropy(labels=LABELS):
    return np.mean([-math.log(P[at][labels[at]]) for at in PIXELS if labels[at] != 255])


def kd(temperature=lambda at: 1):
    return np.mean([
        -softmax(T[at] / temperature(at)) @ np.log(softmax(Z[at][:OLD] / temperature(at))) / OLD
        for at in PIXELS
    ])  # fmt: skip


def unce():
    labelled = [at for at in PIXELS if LABELS[at] != 255]
    right = [P[at][LABELS[at]] if LABELS[at] else P[at][:OLD].sum() for at in labelled]
    return -np.log(right).sum() / len(PIXELS)


def unkd():
    merged = np.stack([P[..., 0] + P[..., OLD:].sum(-1), P[..., 1], P[..., 2]], -1)
    return -(Q * np.log(merged)).sum(-1).mean() / OLD


def cell_strips(maps, row_edges, column_edges):
    cells = itertools.product(itertools.pairwise(row_edges), itertools.pairwise(column_edges))
    parts = [maps[..., top:bottom, left:right] for (top, bottom), (left, right) in cells]
    return np.concatenate(
        [p.mean(axis).reshape(len(maps), -1) for p in parts for axis in (2, 3)], 1
    )


def squared_maps():
    logits = STUDENT.coarse_logits[:, :OLD].clone()
    logits[:, 0] += STUDENT.coarse_logits[:, 3] + STUDENT.coarse_logits[:, 4]
    ours = [*STUDENT.stages, STUDENT.context, logits]
    theirs = [*TEACHER.stages, TEACHER.context, TEACHER.coarse_logits]
    return [(a.double() ** 2, b.double() ** 2) for a, b in zip(ours, theirs, strict=True)]


def distance(ours, theirs):
    return np.mean([np.linalg.norm(np.ravel(a - b)) for a, b in zip(ours, theirs, strict=True)])


def over_maps(distances):
    return (
        math.sqrt(ALL / 2) * (0.01 * sum(distances[:-1]) + 0.0005 * distances[-1]) / len(distances)
    )


def test_ft(method):
    check(method("ft"), {"cross_entropy": cross_entropy()})


def test_lwf(method):
    check(method("lwf"), {"cross_entropy": cross_entropy(), "distillation": 100 * kd()})


def test_ilt(method):
    drift = np.mean(np.square((STUDENT.stages[3] - TEACHER.stages[3]).numpy()))
    expected = {"cross_entropy": cross_entropy(), "distillation": 100 * kd()}
    check(method("ilt"), expected | {"features": 100 * drift})


def test_lwf_mc(method):
    def binary(logits, targets):
        return -(targets * np.log(expit(logits)) + (1 - targets) * np.log(expit(-logits))).sum()

    labelled = [binary(Z[at], np.eye(ALL)[LABELS[at]]) for at in PIXELS if LABELS[at] != 255]
    distilled = [binary(Z[at][:OLD], expit(T[at])) for at in PIXELS]
    expected = {"binary_cross_entropy": np.mean(labelled), "distillation": 10 * np.mean(distilled)}
    check(method("lwf_mc"), expected)


@pytest.mark.parametrize("name", ["mib", "ewf", "nest"])
def test_mib_and_the_methods_on_it(method, name):
    check(method(name), {"cross_entropy": unce(), "distillation": 10 * unkd()})


def test_plop(method):
    plop, thresholds = method("plop"), [0.1, 0.15, 0.2]
    plop.thresholds.copy_(torch.tensor(thresholds))
    entropies = entropy(Q, axis=-1) / (OLD * math.log(OLD) * math.log(ALL))
    targets = LABELS.copy()
    for at in PIXELS:
        if LABELS[at] == 0:
            targets[at] = Q[at].argmax() if entropies[at] < thresholds[Q[at].argmax()] else 255
    accepted = [np.mean(targets[image][LABELS[image] == 0] != 255) for image in range(2)]
    assert all(0.2 < share < 0.8 for share in accepted)
    terms = [-accepted[at[0]] * math.log(P[at][targets[at]]) for at in PIXELS if targets[at] != 255]

    def embedded(maps):
        edges = [[np.linspace(0, side, n + 1).round().astype(int) for side in maps.shape[2:]]
                 for n in (1, 2, 4)]  # fmt: skip
        return np.concatenate([cell_strips(maps.numpy(), *grid) for grid in edges], 1)

    pod = over_maps([distance(embedded(a), embedded(b)) for a, b in squared_maps()])
    check(plop, {"cross_entropy": sum(terms) / len(PIXELS), "local_pod": pod})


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
    expected = {"cross_entropy": unce(), "distillation": 100 * unkd()}
    check(
        method("rcil"), expected | {"spatial": over_maps(spatials), "channel": over_maps(channels)}
    )


def test_cat_sd(method):
    labels = LABELS.copy()
    labels[1, :3] = 2  # replayed
    difference = (STUDENT.stages[3] - TEACHER.stages[3]).numpy()
    grids = ([0, 7, 14], [0, 4, 7, 10, 14], [0, 3, 11, 14])
    pooled = np.concatenate([cell_strips(difference, edges, edges) for edges in grids], 1)
    expected = {
        "cross_entropy": cross_entropy(labels),
        "distillation": 100 * kd(lambda at: 3 if labels[at] == 2 else 4),
        "features": 50 * (np.mean(difference**2) + np.mean(pooled**2)),
    }
    check(method("cat_sd"), expected, labels)


def test_mbs(method):
    mbs = method("mbs")
    rows = wave((ALL, 8), 2.1).float()
    mbs.lesson.student.head.classifier.weight.data = rows[..., None, None]
    errors = (STUDENT.features - TEACHER.features).square().mean(1).numpy()
    targets, drifts, distilled = LABELS.copy(), [], []
    for at in PIXELS:
        q, wanted = Q[at], np.append(Q[at], [0, 0])
        if LABELS[at] == 0 and q.argmax() > 0 and q.max() >= 0.7:
            targets[at] = q.argmax()
            drifts.append(errors[at])
        elif LABELS[at] == 0 and q[0] < 0.5:
            targets[at] = 255
        elif LABELS[at] == 0:
            drifts.append(q[0] * errors[at])
        elif LABELS[at] != 255:
            wanted[0], wanted[LABELS[at]] = 0, q[0]
        distilled.append(-wanted @ np.log(P[at]) / ALL)
    assert set(targets[LABELS == 0]) == {0, 1, 2, 255}
    pairs = [(new, other) for new in (3, 4) for other in range(ALL) if other != new]
    cosines = [abs(F.cosine_similarity(rows[a], rows[b], 0).item()) for a, b in pairs]
    expected = {
        "cross_entropy": cross_entropy(targets),
        "features": np.mean(drifts),
        "distillation": 25 * np.mean(distilled),
        "orthogonality": 2 / ALL * np.mean(cosines),
    }
    check(mbs, expected)


def test_row_overlap_moves_only_the_new_rows():
    weight = wave((5, 8, 1, 1), 2.1).requires_grad_()
    orthogonality_loss(weight, 3).backward()
    assert weight.grad.flatten(1).any(1).tolist() == [False] * 3 + [True] * 2


def test_an_image_without_background_leaves_the_others_loss_alone():
    labels, everywhere = torch.zeros(2, *SIDE, dtype=torch.long), torch.ones(2, *SIDE, dtype=bool)
    guesses = labels.clone()
    labels[1] = 3
    loss = pseudo_label_loss(STUDENT.logits, labels, guesses, everywhere)
    assert loss.item() == pytest.approx(-np.log(P[0, ..., 0]).mean() / 2, rel=1e-5)


def test_histogram_medians_accumulate_counts():
    counts = torch.tensor([[0, 8, 0, 0], [6, 0, 1, 1], [1, 1, 1, 5], [0, 0, 0, 0]])
    assert histogram_medians(counts).tolist() == pytest.approx([0.375, 1 / 6, 0.8, 0])


@pytest.mark.parametrize("size", [(7, 13), (13, 7), (2, 3), (1, 1)])
def test_strips_leave_out_no_pixel(size):
    maps = torch.zeros(1, 1, *size, requires_grad=True)
    pooled = strip_pool(maps, (HALVES, QUARTERS))
    pooled.sum().backward()
    assert pooled.isfinite().all()
    assert (maps.grad > 0).all()
