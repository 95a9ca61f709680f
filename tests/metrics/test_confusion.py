"""Confusion matrices and IoUs, against scikit-learn."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as reference

from surg.metrics.confusion import class_iou, confusion_matrix, iou_metrics

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)


@st.composite
def label_maps(draw):
    """Draw truth, prediction and class count, with some absent classes and ignored pixels."""
    class_count = draw(st.sampled_from([2, 3, 5, 19, 255]))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = draw(st.tuples(st.integers(1, 3), st.integers(1, 20), st.integers(1, 20)))
    present = rng.choice(class_count, draw(st.integers(1, class_count)), replace=False)
    truth = rng.choice([*present, 255], shape)
    truth.flat[0] = present[0]
    correct = (rng.random(shape) < draw(st.floats(0, 1))) & (truth != 255)
    predicted = np.where(correct, truth, rng.integers(0, class_count, shape))
    return truth.astype(np.uint8), predicted.astype(np.uint8), class_count


def reference_iou(truth, predicted, labels, average):
    valid = truth != 255
    return 100 * reference.jaccard_score(
        truth[valid], predicted[valid], labels=labels, average=average, zero_division=0
    )


@seeded
@given(label_maps())
@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_counts_and_ious_match(case):
    truth, predicted, class_count = case
    labels, valid = np.arange(class_count), truth != 255
    counts = confusion_matrix(*case)
    expected = reference.confusion_matrix(truth[valid], predicted[valid], labels=labels)
    np.testing.assert_array_equal(counts, expected)
    ious = np.where(np.isin(labels, truth), reference_iou(truth, predicted, labels, None), np.nan)
    np.testing.assert_allclose(class_iou(counts), ious)


@seeded
@given(label_maps(), st.data())
@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_means_cover_their_classes_that_have_ground_truth(case, data):
    truth, predicted, class_count = case
    order = data.draw(st.permutations(range(1, class_count)))
    old_count = data.draw(st.integers(1, class_count - 1))
    old, new = order[:old_count], order[old_count:]
    metrics = iou_metrics(confusion_matrix(*case), [str(n) for n in range(class_count)], old, new)
    groups = {"miou": [0, *order], "miou_instruments": order, "miou_old": old, "miou_new": new}
    for name, ids in groups.items():
        if scored := [class_id for class_id in ids if class_id in truth]:
            assert metrics[name] == pytest.approx(reference_iou(truth, predicted, scored, "macro"))
        else:
            assert name not in metrics
    assert metrics["share/0"] == pytest.approx(100 * np.mean(predicted[truth != 255] == 0))


@seeded
@given(label_maps())
def test_frames_add_up_and_keep_their_leading_axis(case):
    truth, predicted, class_count = case
    pairs = zip(truth, predicted, strict=True)
    per_frame = np.stack([confusion_matrix(*pair, class_count) for pair in pairs])
    np.testing.assert_array_equal(per_frame.sum(0), confusion_matrix(*case))
    np.testing.assert_array_equal(class_iou(per_frame), [class_iou(one) for one in per_frame])


def test_only_ignored_pixels_give_no_iou():
    counts = confusion_matrix(np.full((4, 4), 255, np.uint8), np.ones((4, 4), np.uint8), 2)
    metrics = iou_metrics(counts, ["background", "hook"], [1], [])
    assert metrics == {"share/background": 0, "share/hook": 0}
