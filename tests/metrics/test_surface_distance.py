"""Normalised surface distance and Dice, against SciPy and against values from MONAI."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import binary_erosion
from scipy.spatial.distance import cdist

from surg.metrics.surface_distance import frame_nsd, nsd_metrics

# From MONAI 1.6.2, on `ellipses`: `compute_surface_dice` with these tolerances, and `compute_dice`.
MONAI_NSD = {10: [65.3543, 90.1582], 2.5: [22.8346, 60.6327]}
MONAI_DICE = [88.657, 74.8519, 92.7332]


def ellipses():
    """Return a true and a predicted map. The classes touch, and one leaves the frame."""
    y, x = np.mgrid[:120, :160]
    truth = np.zeros((120, 160), np.uint8)
    predicted = truth.copy()
    truth[(x - 50) ** 2 + 2 * (y - 60) ** 2 < 1600] = 1
    truth[(x - 120) ** 2 + (y - 100) ** 2 < 2500] = 2
    predicted[2 * (x - 58) ** 2 + (y - 55) ** 2 < 1600] = 1
    predicted[(x - 118) ** 2 + (y - 104) ** 2 < 2300] = 2
    predicted[5:15, 130:150] = 2
    return truth, predicted


def brute_force_nsd(true_mask, predicted_mask, tolerance):
    if not (true_mask.any() and predicted_mask.any()):
        return 0
    edges = [np.argwhere(mask & ~binary_erosion(mask)) for mask in (true_mask, predicted_mask)]
    distances = cdist(*edges)
    return np.mean(np.concatenate([distances.min(0), distances.min(1)]) <= tolerance)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    seed=st.integers(0, 10**6),
    cells=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    cell_size=st.integers(1, 5),
    tolerance=st.sampled_from([0, 1, 1.5, 2, 5, 10, 1e9]),
)
def test_nsd_equals_a_comparison_of_all_boundary_pixels(seed, cells, cell_size, tolerance):
    coarse = np.random.default_rng(seed).choice([0, 0, 0, 1, 2, 254], (2, *cells))
    truth, predicted = coarse.repeat(cell_size, 1).repeat(cell_size, 2).astype(np.uint8)
    predicted = np.roll(predicted, 1, 1)
    expected = {
        class_id: brute_force_nsd(truth == class_id, predicted == class_id, tolerance)
        for class_id in np.unique(coarse[coarse > 0]).tolist()
    }
    assert frame_nsd(truth, predicted, tolerance) == pytest.approx(expected)


def test_what_is_predicted_on_ignored_pixels_does_not_count():
    truth = np.zeros((20, 30), np.uint8)
    truth[5:15, 5:15] = 1
    truth[:, 15:] = 255
    predicted = np.zeros_like(truth)
    predicted[5:15, 5:28] = 1
    predicted[:3, 20:] = 2
    assert frame_nsd(truth, predicted, tolerance=0) == {1: 1}


def test_a_class_is_averaged_over_the_frames_that_have_or_predict_it():
    frames = [{1: 1.0, 3: 0.2}, {}, {1: 0.0}]
    expected = {"nsd": 35, "nsd/a": 50, "nsd/c": 20}
    assert nsd_metrics(frames, ["background", "a", "b", "c"]) == pytest.approx(expected)
    assert nsd_metrics([{}], ["background", "a"]) == {}


def test_the_score_command_agrees_with_monai(cli, tmp_path):
    folders = [tmp_path / "truth", tmp_path / "predicted"]
    for folder, labels in zip(folders, ellipses(), strict=True):
        folder.mkdir()
        Image.fromarray(labels).save(folder / "frame.png")

    for tolerance, options in ((10, []), (2.5, ["--tolerance", 2.5])):
        scores = json.loads(cli("score", *folders, *options, "--json").out)
        assert [scores["nsd/1"], scores["nsd/2"]] == pytest.approx(MONAI_NSD[tolerance], abs=1e-3)
    dice = [scores[f"dice/{name}"] for name in ("background", "1", "2")]
    assert dice == pytest.approx(MONAI_DICE, abs=1e-3)
    assert scores["dice"] == pytest.approx(np.mean(MONAI_DICE), abs=1e-3)
    assert f"{np.mean(MONAI_NSD[10]):.2f}" in cli("score", *folders).out
    assert "--tolerance" in cli("score", *folders, "--tolerance", -1, status=2).err
