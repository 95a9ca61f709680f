import numpy as np
import torch

from surg.training.augment import flip_frames, sample_warps, warp_frames


def frames_with_a_box():
    labels = torch.zeros(16, 32, 48, dtype=torch.long)
    labels[:, 8:20, 10:30] = 4
    return (50 * labels)[..., None].expand(-1, -1, -1, 3).byte(), labels


def test_labels_move_with_their_pixels():
    images, labels = frames_with_a_box()
    warps = sample_warps(16, (32, 48), 0.3, np.random.default_rng(0))
    warped_images, warped_labels = warp_frames(images, labels, warps)
    assert warped_labels.unique().tolist() == [0, 4]
    assert (warped_labels != labels).flatten(1).any(1).all()
    assert ((warped_images[..., 0] > 100) == (warped_labels == 4)).float().mean() > 0.995


def test_strength_zero_changes_nothing():
    warps = sample_warps(16, (32, 48), 0, np.random.default_rng(0))
    torch.testing.assert_close(warp_frames(*frames_with_a_box(), warps), frames_with_a_box())


def test_only_the_chosen_frames_are_flipped():
    images, labels = frames_with_a_box()
    chosen = torch.arange(len(images)) % 2 == 0
    for before, after in zip((images, labels), flip_frames(images, labels, chosen), strict=True):
        assert torch.equal(after[chosen], before[chosen].flip(2))
        assert torch.equal(after[~chosen], before[~chosen])
