"""What the memory and replay store, and which data must not affect them."""

import numpy as np
import pytest
import torch

from surg.continual.protocol import plan_steps
from surg.data.store.dataset import IGNORE
from surg.errors import UserError
from surg.rebalance.memory import (
    Cutouts,
    CutoutSettings,
    class_shares,
    collect_cutouts,
    most_representative,
)
from surg.rebalance.replay import collect_frames
from tests.continual.toys import CLASSES, SIZE, SPLITS, toy_pixels

STEPS = plan_steps(CLASSES, "2-1", None)
FRAME_BYTES = 3 * SIZE[0] * SIZE[1]
TRAIN = np.array(SPLITS) == "train"


def everything_stored(frames, steps):
    stored = {"shares": torch.tensor(class_shares(frames, steps))}
    for choice in ("random", "diverse"):
        settings = CutoutSettings(per_class=2, choice=choice)
        stored[choice] = collect_cutouts(frames, steps, settings, 0).tensors()
    return stored | {"replay": vars(collect_frames(frames, steps, 100 * FRAME_BYTES, 0))}


def source_rows(stored, images):
    return [np.flatnonzero((images == frame.numpy()).all((1, 2, 3)))[0] for frame in stored.pixels]


def test_validation_and_test_frames_have_no_effect(frames_from):
    images, masks = toy_pixels()
    before = everything_stored(frames_from(images, masks), STEPS)
    images[~TRAIN], masks[~TRAIN] = 255 - images[~TRAIN], 3
    after = everything_stored(frames_from(images, masks), STEPS)
    torch.testing.assert_close(before, after, rtol=0, atol=0)


@pytest.mark.parametrize("count", [1, 2])
def test_future_labels_have_no_effect(frames_from, count):
    images, masks = toy_pixels()
    before = everything_stored(frames_from(images, masks), STEPS[:count])
    masks[~np.isin(masks, [*STEPS[count - 1].channels, IGNORE])] = 0
    after = everything_stored(frames_from(images, masks), STEPS[:count])
    torch.testing.assert_close(before, after, rtol=0, atol=0)


def test_a_cutout_holds_only_its_instruments_pixels(frames_from):
    images, masks = toy_pixels()
    cutouts = collect_cutouts(frames_from(images, masks), STEPS, CutoutSettings(per_class=3), 0)
    assert cutouts.class_ids.bincount().tolist() == [0, 3, 3, 3, 3]
    canvases = cutouts.unpack(range(len(cutouts.class_ids)))
    for pixels, class_id in zip(canvases.numpy(), cutouts.class_ids.tolist(), strict=True):
        candidates = images[TRAIN] * (masks[TRAIN] == class_id)[..., None]
        assert (candidates == pixels[..., :3]).all((1, 2, 3)).any()


def test_cutouts_are_stored_without_their_canvas():
    torch.manual_seed(0)
    pixels = torch.zeros(2, 30, 45, 4, dtype=torch.uint8)  # the width is not a multiple of 8
    pixels[:, 3:9, 40:] = torch.randint(256, (2, 6, 5, 4))
    pixels[:, 3:9, 40:, 3] = 255
    cutouts = Cutouts.pack(pixels, torch.tensor([1, 2]), torch.rand(2, 3))
    assert sum(tensor.nbytes for tensor in cutouts.tensors().values()) < pixels.nbytes / 10
    loaded = Cutouts.from_tensors(cutouts.tensors())
    torch.testing.assert_close(vars(loaded), vars(cutouts))
    assert torch.equal(loaded.unpack([1, 0, 1]), pixels[[1, 0, 1]])


def test_diverse_choice_covers_each_cluster_before_an_outlier():
    points = torch.tensor([0.0, 0.1, 0.2, 0.3, 10, 10.1, 10.2, 10.3, 20, 20.1, 20.2, 30])[:, None]
    chosen = points[most_representative(points, 3), 0]
    assert sorted(chosen.round().tolist()) == [0, 10, 20]
    assert sorted(most_representative(torch.zeros(3, 2), 5)) == [0, 1, 2]


def test_class_shares(frames_from):
    images, masks = toy_pixels()
    instruments = [(masks[TRAIN] == class_id).mean() for class_id in (1, 2, 3, 4)]
    shares = class_shares(frames_from(images, masks), STEPS)
    assert shares == pytest.approx([1 - sum(instruments), *instruments])


@pytest.mark.parametrize("seed", range(5))
def test_replay_fills_its_budget_with_the_labels_of_their_step(frames_from, seed):
    images, masks = toy_pixels()
    stored = collect_frames(frames_from(images, masks), STEPS, 5 * FRAME_BYTES - 1, seed)
    assert len(stored.pixels) == 4
    truth, labels = masks[source_rows(stored, images)], stored.labels.numpy()
    assert ((labels == truth) | (labels == 0)).all()
    assert (labels != truth).any()  # some frame shows a class of another step
    assert set(np.unique(labels)) == {0, 1, 2, 3, 4, IGNORE}


def test_replay_draws_a_rare_class_as_often_as_a_common_one(frames_from):
    images, masks = toy_pixels()
    masks[:] = 0
    for number, class_id in enumerate([1, 1, 1, 1, 2, 2, 3, 4]):
        masks[number, :9] = class_id
    stored = collect_frames(frames_from(images, masks), STEPS, 100 * FRAME_BYTES, 0)
    drawn = torch.bincount(stored.labels[:, 0, 0].long(), stored.weights)
    assert drawn.tolist() == pytest.approx([0, 0.25, 0.25, 0.25, 0.25])


def test_pseudo_labels_fill_in_only_what_was_not_labelled(frames_from):
    frames = frames_from(*toy_pixels())
    unfilled = collect_frames(frames, STEPS, 4 * FRAME_BYTES, 0).labels
    filled = collect_frames(frames, STEPS, 4 * FRAME_BYTES, 0, lambda *_: np.full(SIZE, 3)).labels
    labelled = (unfilled == 3).flatten(1).any(1)
    assert labelled.any()
    assert not labelled.all()
    assert torch.equal(filled, torch.where((unfilled == 0) & ~labelled[:, None, None], 3, unfilled))


def test_errors_name_the_class(frames_from):
    images, masks = toy_pixels()
    with pytest.raises(UserError, match=r"room for 1 frames.*'(hook|clipper)'"):
        collect_frames(frames_from(images, masks), STEPS, FRAME_BYTES, 0)
    masks[TRAIN[:, None, None] & (masks == 3)] = 0
    with pytest.raises(UserError, match="No training frame shows clipper"):
        collect_cutouts(frames_from(images, masks), STEPS, CutoutSettings(), 0)
    masks[0, -1, -1] = 3
    with pytest.raises(UserError, match=r"'clipper' has no usable cut-out.*memory\.min_area"):
        collect_cutouts(frames_from(images, masks), STEPS, CutoutSettings(), 0)
