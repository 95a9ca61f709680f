"""Tests of each branch of the two passes, and of merging class maps into a label map."""

import numpy as np
import pytest
import torch

from surg.rosis.model.combine import (
    NO_QUADRANT,
    QUADRANTS,
    CombineRule,
    centroid_quadrant,
    combine_passes,
    decide_classes,
    label_map,
)
from surg.rosis.model.network import PromptOutput

SIZE = (2, 2)
NAME = torch.tensor([[0.1, 0.9], [0.1, 0.1]])
DESCRIPTION = torch.tensor([[0.3, 0.7], [0.1, 0.7]])  # the mean with NAME passes 0.5 at right top
LOCATION = torch.tensor([[0.8, 0.2], [0.4, 0.1]])


def output_of(masks, existence):
    """Return the logits of these mask and existence probabilities."""
    existence = torch.tensor(existence)
    return PromptOutput(torch.stack(masks).logit(), existence.logit(), torch.zeros_like(existence))


def run_both_passes(name, description, location, masks=(NAME, DESCRIPTION), rule=None, refine=True):
    """Return one class's map, and the quadrants that its second pass prompted.

    The first three arguments are the existence probabilities of its prompts.
    """
    quadrants_prompted = []

    def second_pass(classes, quadrants):
        quadrants_prompted.extend(QUADRANTS[quadrant] for quadrant in quadrants)
        return output_of([LOCATION], [location])

    first_pass = output_of(list(masks), [name, description]).map(lambda logits: logits[None])
    decisions = decide_classes(
        first_pass, second_pass if refine else None, rule or CombineRule(), SIZE
    )
    return combine_passes(first_pass, decisions, SIZE).class_maps[0], quadrants_prompted


def test_a_class_below_the_threshold_is_empty_and_not_prompted_again():
    result, quadrants_prompted = run_both_passes(0.8, 0.1, 0.9)
    assert not result.any()
    assert quadrants_prompted == []


def test_a_rejected_second_pass_leaves_the_mean_of_two():
    result, quadrants_prompted = run_both_passes(0.8, 0.3, 0.49)
    torch.testing.assert_close(result, (NAME + DESCRIPTION) / 2)
    assert quadrants_prompted == [("right", "top")]


@pytest.mark.parametrize("existence", [(0.8, 0.3, 0.9), (0.5, 0.5, 0.5)])
def test_an_accepted_second_pass_gives_the_mean_of_three(existence):
    torch.testing.assert_close(run_both_passes(*existence)[0], (NAME + DESCRIPTION + LOCATION) / 3)


def test_an_empty_first_mask_skips_the_second_pass():
    result, quadrants_prompted = run_both_passes(0.9, 0.9, 0.9, masks=(NAME / 2, DESCRIPTION / 2))
    torch.testing.assert_close(result, (NAME + DESCRIPTION) / 4)
    assert quadrants_prompted == []


def test_without_refinement_there_is_one_pass():
    torch.testing.assert_close(
        run_both_passes(0.9, 0.9, 0.9, refine=False)[0], (NAME + DESCRIPTION) / 2
    )


def test_probabilities_are_averaged_and_not_their_logits():
    assert not run_both_passes(0.999, 0.1, 0.9, rule=CombineRule(threshold=0.6))[0].any()


def test_each_class_is_decided_separately():
    first_pass = output_of([NAME, NAME.T, NAME.flip(1)], [0.1, 0.9, 0.9]).map(
        lambda logits: logits[:, None]
    )

    def second_pass(classes, quadrants):
        assert (classes.tolist(), quadrants.tolist()) == ([1, 2], [2, 0])
        return output_of([DESCRIPTION, LOCATION], [0.6, 0.8])

    decisions = decide_classes(first_pass, second_pass, CombineRule(location_threshold=0.7), SIZE)
    expected = torch.stack([0 * NAME, NAME.T, (NAME.flip(1) + LOCATION) / 2])
    torch.testing.assert_close(combine_passes(first_pass, decisions, SIZE).class_maps, expected)


def test_prompts_are_averaged_with_learned_mixing_weights():
    first_pass = output_of([NAME, DESCRIPTION], [0.9, 0.9])._replace(
        mixing=torch.tensor([3.0, 1]).log()
    )
    first_pass = first_pass.map(lambda logits: logits[None])
    decisions = decide_classes(first_pass, None, CombineRule(), SIZE)
    result = combine_passes(first_pass, decisions, SIZE).class_maps[0]
    torch.testing.assert_close(result, 0.75 * NAME + 0.25 * DESCRIPTION)


@pytest.mark.parametrize("shape", [(4, 6), (3, 5)])
def test_quadrants_follow_the_centroid_and_ties_go_right_and_down(shape):
    assert QUADRANTS[centroid_quadrant(np.ones(shape, bool))] == ("right", "bottom")
    assert centroid_quadrant(np.zeros(shape, bool)) == NO_QUADRANT
    for mask in np.random.default_rng(0).random((50, *shape)) < 0.5:
        y, x = np.argwhere(mask).mean(0)
        side = "left" if x < (shape[1] - 1) / 2 else "right"
        level = "top" if y < (shape[0] - 1) / 2 else "bottom"
        assert QUADRANTS[centroid_quadrant(mask)] == (side, level)


def test_label_map_ties_and_threshold():
    maps = torch.tensor([[[0.5, 0.7, 0.6, 0.2]], [[0.5, 0.7, 0.9, 0.3]]])
    assert label_map(maps, [2, 5], 0.5, (1, 4)).tolist() == [[0, 2, 5, 0]]
    assert label_map(maps, [0, 5], 0.0, (1, 4)).tolist() == [[0, 0, 5, 5]]


def test_maps_are_enlarged_before_the_argmax():
    maps = torch.rand(3, 4, 5, generator=torch.Generator().manual_seed(0))
    best, index = torch.nn.functional.interpolate(maps[None], (11, 17), mode="bilinear")[0].max(0)
    assert np.array_equal(label_map(maps, [1, 2, 3], 0.5, (11, 17)), (index + 1) * (best > 0.5))
