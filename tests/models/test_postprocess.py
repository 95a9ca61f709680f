import numpy as np
import pytest
import torch
from scipy import ndimage

from surg.models.network import upsampled_argmax
from surg.models.postprocess import Postprocessor, connected_components


def serpentine(height, width):
    mask = np.zeros((height, width), bool)
    mask[::2] = True
    mask[1::4, -1] = True
    mask[3::4, 0] = True
    return mask


def spiral(height, width):
    mask = np.zeros((height, width), bool)
    for inset in range(0, min(height, width) // 2 - 2, 2):
        ring = mask[inset : height - inset, inset : width - inset]
        ring[[0, -1]] = True
        ring[2:, 0] = True
        ring[:, -1] = True
        ring[2, 1] = True  # leads into the next ring
    return mask


def hard_masks(height, width):
    """Return long thin paths in each orientation, and noise whose components are about to join."""
    paths = [serpentine(height, width), serpentine(width, height).T, spiral(height, width)]
    flipped = [np.flip(mask, axes) for mask in paths for axes in ((), 0, 1, (0, 1))]
    rng = np.random.default_rng(0)
    noise = [rng.random((height, width)) < share for share in (0, 0.2, 0.4, 0.42, 0.5, 1)]
    return np.stack(flipped + noise)


def scipy_components(mask):
    """Label each component with its highest cell number."""
    labels, count = ndimage.label(mask, np.ones((3, 3)))
    highest = np.zeros(count + 1, int)
    np.maximum.at(highest, labels.ravel(), np.arange(1, mask.size + 1))
    return highest[labels] * mask


@pytest.mark.parametrize(
    ("size", "exporting"),
    [((1, 9), False), ((84, 147), False), ((84, 147), True), ((192, 336), True)],
)
def test_components_equal_scipys(size, exporting, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: exporting)
    masks = hard_masks(*size)
    labels = connected_components(torch.from_numpy(masks)[:, None])[:, 0]
    assert np.array_equal(labels, [scipy_components(mask) for mask in masks])


def logits_for(labels, probability=0.9):
    """Return logits (1 × 3 × height × width) that give each cell's label this probability."""
    probability = torch.as_tensor(probability).expand(labels.shape)
    is_label = labels == torch.arange(3)[:, None, None]
    return torch.where(is_label, probability, (1 - probability) / 2).log()[None]


def two_boxes():
    """Return 20 × 20 labels: 60 cells of class 1 and, apart from them, 4 cells of class 2."""
    labels = torch.zeros(20, 20, dtype=torch.long)
    labels[2:8, 2:12] = 1
    labels[14:16, 14:16] = 2
    return labels


def test_the_defaults_change_nothing():
    logits = logits_for(two_boxes())
    assert torch.equal(Postprocessor(thresholds=(0, 0))(logits), logits)


def test_a_component_takes_the_class_with_the_highest_summed_probability():
    labels = two_boxes()
    labels[2:8, 2:8] = 2  # more cells, but 36 × 0.4 + 24 × 0.05 is less than 36 × 0.3 + 24 × 0.9
    probability = torch.full((20, 20), 0.9)
    probability[2:8, 2:8] = 0.4
    voted = Postprocessor(vote=True)(logits_for(labels, probability))
    assert torch.equal(voted.argmax(1)[0], two_boxes())


@pytest.mark.parametrize(("min_area", "kept"), [(0.01, [1, 2]), (0.011, [1]), (0.16, [])])
def test_components_under_the_minimum_area_are_dropped(min_area, kept):
    labels = two_boxes()
    cleaned = Postprocessor(min_area=min_area)(logits_for(labels))
    assert torch.equal(cleaned.argmax(1)[0], labels * torch.isin(labels, torch.tensor(kept)))


def test_a_threshold_acts_on_one_class_of_one_frame():
    labels = two_boxes()
    logits = torch.cat([logits_for(labels, 0.6), logits_for(labels, 0.8)])
    unsure, sure = Postprocessor(thresholds=(0.5, 0.7))(logits).argmax(1)
    assert torch.equal(unsure, labels * (labels == 1))
    assert torch.equal(sure, labels)


def test_the_edges_of_kept_components_stay_in_place_at_full_size():
    logits = logits_for(two_boxes())
    processed = Postprocessor(vote=True, min_area=0.001)(logits)
    assert torch.equal(upsampled_argmax(processed, (80, 80)), upsampled_argmax(logits, (80, 80)))
