import numpy as np
import torch

from surg.training.augment import sample_warps, warp_frames


def marked_frames():
    labels = torch.zeros(16, 32, 48, dtype=torch.long)
    labels[:, 8:20, 10:30] = 4
    return (50 * labels)[..., None].expand(-1, -1, -1, 3).byte(), labels


def test_labels_move_with_their_pixels():
    images, labels = marked_frames()
    warps = sample_warps(16, (32, 48), 0.3, np.random.default_rng(0))
    moved_images, moved = warp_frames(images, labels, warps)
    assert moved.unique().tolist() == [0, 4]
    assert (moved != labels).flatten(1).any(1).all()
    assert ((moved_images[..., 0] > 100) == (moved == 4)).float().mean() > 0.995


def test_no_strength_changes_nothing():
    warps = sample_warps(16, (32, 48), 0, np.random.default_rng(0))
    torch.testing.assert_close(warp_frames(*marked_frames(), warps), marked_frames())
