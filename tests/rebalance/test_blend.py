"""Blending and rendering, on cut-outs of one flat colour each."""

from collections import Counter

import pytest
import torch

from surg.models.network import Output
from surg.rebalance.blend import Blender, BlendSettings, majority_classes
from surg.rebalance.compose import CHUNK_SIZE, Backgrounds, Composer, Composites
from surg.rebalance.memory import Cutouts

CPU = torch.device("cpu")
CLASS_IDS = torch.tensor([1, 1, 3, 4])
TISSUE_COLOUR = 49
IN_PLACE = {"rotation": 0, "scale": 1, "flip": False, "shift": 0}


def colour_of(class_ids):
    return 50 + 20 * class_ids


def make_composer():
    pixels = torch.zeros(len(CLASS_IDS), 32, 48, 4, dtype=torch.uint8)
    for index, class_id in enumerate(CLASS_IDS):
        pixels[index, 10:22, 6 + 2 * index : 20 + 2 * index] = torch.tensor(
            [colour_of(class_id)] * 3 + [255]
        )
    cutouts = Cutouts.pack(pixels, CLASS_IDS, torch.full((len(CLASS_IDS), 3), 99.0))
    tissue = torch.full((3, 32, 48, 3), TISSUE_COLOUR, dtype=torch.uint8)
    return Composer(cutouts, Backgrounds(tissue), CPU)


COMPOSER = make_composer()


def place(probe=None, seed=0, **settings):
    return Blender(COMPOSER, BlendSettings(**{"samples": 48} | settings), seed).place(probe)


def true_classes(placements):
    return CLASS_IDS[placements.cutout[:, 0]]


@pytest.mark.parametrize(
    ("probe", "later"),
    [
        (
            lambda placements: torch.full((len(placements),), 3),
            lambda first: torch.full_like(first, 3),
        ),
        (lambda placements: torch.zeros(len(placements), dtype=torch.long), lambda first: first),
        (true_classes, lambda first: first),
    ],
    ids=["confused", "missed", "correct"],
)
def test_later_pastes_follow_the_probe(probe, later):
    classes = CLASS_IDS[place(probe, number=3).cutout]
    assert set(classes[:, 0].tolist()) == {1, 3, 4}
    assert torch.equal(classes[:, 1:], later(classes[:, :1]).expand(-1, 3))


def test_the_probe_sees_the_first_paste_at_its_final_position():
    probed = []

    def probe(first_pastes):
        probed.append(first_pastes)
        return true_classes(first_pastes)

    placements = place(probe, samples=CHUNK_SIZE)
    assert torch.equal(probed[0].cutout_warp, placements.cutout_warp[:, :1])


def test_the_majority_is_taken_within_the_paste_and_in_class_ids():
    predicted = torch.tensor([[[0, 0, 0, 0, 1, 2, 2]], [[1, 1, 1, 1, 0, 0, 2]]])
    logits = torch.eye(3)[predicted].permute(0, 3, 1, 2)
    pastes = torch.tensor([[[0, 0, 0, 0, 1, 1, 1]]] * 2)
    composites = Composites(None, None, pastes, None)
    output = Output([], None, None, logits, (1, 7))
    assert majority_classes(lambda _: output, (0, 4, 3), composites).tolist() == [3, 0]


def test_random_blending_draws_classes_evenly_and_independently():
    pairs = Counter(map(tuple, CLASS_IDS[place(samples=900).cutout].tolist()))
    assert len(pairs) == 9
    assert all(70 < count < 135 for count in pairs.values())  # though class 1 has two cut-outs


def test_samples_per_class():
    blender = Blender(COMPOSER, BlendSettings(samples=7, per_class=True), 0)
    first_classes = true_classes(blender.place(None))[: blender.sample_count]
    assert Counter(first_classes.tolist()) == {1: 7, 3: 7, 4: 7}


@pytest.mark.parametrize("settings", [{}, {"per_class": True}, {"shift": 0.1, "colour_match": 1}])
def test_a_larger_set_extends_a_smaller_one(settings):
    small, large = (place(true_classes, samples=count, **settings) for count in (10, 60))
    assert len(small) < len(large)
    for name, tensor in small.tensors().items():
        assert torch.equal(tensor, large.tensors()[name][: len(small)])


@pytest.mark.parametrize("seed", range(6))
def test_every_pixel_has_the_colour_of_its_label(seed):
    composites = COMPOSER.render(place(seed=seed, number=seed % 3, rotation=180, scale=2))
    expected = torch.where(composites.labels > 0, colour_of(composites.labels), TISSUE_COLOUR)
    assert torch.equal(composites.images, expected[..., None].expand(-1, -1, -1, 3))
    assert composites.labels.flatten(1).any(1).all()


def test_later_pastes_cover_earlier_ones():
    placements = place(**IN_PLACE)
    first, second = (
        COMPOSER.cutouts.unpack(placements.cutout[:, index].tolist())[..., 3] > 0
        for index in (0, 1)
    )
    assert (first & second).any()
    assert torch.equal(COMPOSER.render(placements).pastes.long(), torch.where(second, 2, first))


def test_only_flips_and_free_placement_move_a_cutout_to_the_other_side():
    def share_on_the_right(**settings):
        labels = COMPOSER.render(place(number=0, **settings)).labels
        return labels[..., 34:].flatten(1).any(1).float().mean()

    assert share_on_the_right(flip=False, shift=0.05, scale=1.1) == 0
    assert share_on_the_right(**IN_PLACE | {"flip": True}) > 0.3
    assert share_on_the_right(**IN_PLACE | {"shift": None}) > 0.2


def test_colour_matching_adjusts_to_the_backgrounds_lighting():
    composites = COMPOSER.render(place(colour_match=1))  # the background is half as bright
    pasted = composites.labels > 0
    assert torch.equal(composites.images[pasted][:, 0], colour_of(composites.labels[pasted]) // 2)


def test_feathering_softens_the_outline_and_keeps_the_labels():
    hard, soft = (COMPOSER.render(place(number=0, feather=on, **IN_PLACE)) for on in (False, True))
    assert torch.equal(hard.labels, soft.labels)
    changed_rows = (hard.images != soft.images).any((0, 2, 3)).nonzero().flatten().tolist()
    assert (changed_rows[0], changed_rows[-1]) == (9, 22)
    assert torch.equal(hard.images[:, 12:20, 14:18], soft.images[:, 12:20, 14:18])


def test_replay_warps_labels_with_their_frames_and_follows_the_weights():
    labels = torch.zeros(3, 32, 48, dtype=torch.uint8)
    labels[1, 8:20, 10:30] = 4
    weights = torch.tensor([0, 1, 0]).double()
    pixels = (50 * labels)[..., None].expand(-1, -1, -1, 3)
    composer = Composer(COMPOSER.cutouts, Backgrounds(pixels, labels, weights), CPU)
    placements = Blender(composer, BlendSettings(samples=16), 0).place(None, paste=False)
    composites = composer.render(placements)
    assert placements.background.unique().tolist() == [1]
    assert composites.labels.unique().tolist() == [0, 4]
    assert ((composites.images[..., 0] > 100) == (composites.labels == 4)).float().mean() > 0.995
