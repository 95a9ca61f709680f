"""The two-pass rule, branch by branch, and the merge to a label map."""

import numpy as np
import pytest
import torch

from surg.rosis.model.combine import (
    NOWHERE,
    QUADRANTS,
    Rule,
    class_maps,
    decide,
    label_map,
    quadrant_of,
)
from surg.rosis.model.network import PromptOutput

SIZE = (2, 2)
NAME = torch.tensor([[0.1, 0.9], [0.1, 0.1]])
DESCRIPTION = torch.tensor([[0.3, 0.7], [0.1, 0.7]])  # with the name: the right top alone
LOCATION = torch.tensor([[0.8, 0.2], [0.4, 0.1]])


def answer(masks, existence):
    existence = torch.tensor(existence)
    return PromptOutput(torch.stack(masks).logit(), existence.logit(), torch.zeros_like(existence))


def combined(p1, p2, p3, masks=(NAME, DESCRIPTION), rule=None, refine=True):
    """One class's map, and the quadrants that the second pass asked for."""
    asked = []

    def locate(classes, quadrants):
        asked.extend(QUADRANTS[quadrant] for quadrant in quadrants)
        return answer([LOCATION], [p3])

    first = answer(list(masks), [p1, p2]).each(lambda part: part[None])
    decision = decide(first, locate if refine else None, rule or Rule(), SIZE)
    return class_maps(first, decision, SIZE)[0], asked


def test_a_class_below_the_threshold_is_empty_and_not_asked_again():
    result, asked = combined(0.8, 0.1, 0.9)
    assert not result.any()
    assert asked == []


def test_a_refused_second_pass_leaves_the_mean_of_two():
    result, asked = combined(0.8, 0.3, 0.49)
    torch.testing.assert_close(result, (NAME + DESCRIPTION) / 2)
    assert asked == [("right", "top")]


@pytest.mark.parametrize("chances", [(0.8, 0.3, 0.9), (0.5, 0.5, 0.5)])
def test_an_accepted_second_pass_gives_the_mean_of_three(chances):
    torch.testing.assert_close(combined(*chances)[0], (NAME + DESCRIPTION + LOCATION) / 3)


def test_an_empty_first_mask_skips_the_second_pass():
    result, asked = combined(0.9, 0.9, 0.9, masks=(NAME / 2, DESCRIPTION / 2))
    torch.testing.assert_close(result, (NAME + DESCRIPTION) / 4)
    assert asked == []


def test_without_refinement_there_is_one_pass():
    torch.testing.assert_close(combined(0.9, 0.9, 0.9, refine=False)[0], (NAME + DESCRIPTION) / 2)


def test_probabilities_are_averaged_and_not_their_logits():
    assert not combined(0.999, 0.1, 0.9, rule=Rule(threshold=0.6))[0].any()


def test_classes_take_their_own_branches():
    first = answer([NAME, NAME.T, NAME.flip(1)], [0.1, 0.9, 0.9]).each(lambda part: part[:, None])

    def locate(classes, quadrants):
        assert (classes.tolist(), quadrants.tolist()) == ([1, 2], [2, 0])
        return answer([DESCRIPTION, LOCATION], [0.6, 0.8])

    decision = decide(first, locate, Rule(location_threshold=0.7), SIZE)
    expected = torch.stack([0 * NAME, NAME.T, (NAME.flip(1) + LOCATION) / 2])
    torch.testing.assert_close(class_maps(first, decision, SIZE), expected)


def test_learned_trust_weighs_the_prompts():
    first = answer([NAME, DESCRIPTION], [0.9, 0.9])._replace(trust=torch.tensor([3.0, 1]).log())
    first = first.each(lambda part: part[None])
    result = class_maps(first, decide(first, None, Rule(), SIZE), SIZE)[0]
    torch.testing.assert_close(result, 0.75 * NAME + 0.25 * DESCRIPTION)


@pytest.mark.parametrize("shape", [(4, 6), (3, 5)])
def test_quadrants_follow_the_centroid_and_ties_go_right_and_down(shape):
    assert QUADRANTS[quadrant_of(np.ones(shape, bool))] == ("right", "bottom")
    assert quadrant_of(np.zeros(shape, bool)) == NOWHERE
    for mask in np.random.default_rng(0).random((50, *shape)) < 0.5:
        y, x = np.argwhere(mask).mean(0)
        side = "left" if x < (shape[1] - 1) / 2 else "right"
        level = "top" if y < (shape[0] - 1) / 2 else "bottom"
        assert QUADRANTS[quadrant_of(mask)] == (side, level)


def test_label_map_ties_and_threshold():
    maps = torch.tensor([[[0.5, 0.7, 0.6, 0.2]], [[0.5, 0.7, 0.9, 0.3]]])
    assert label_map(maps, [2, 5], 0.5, (1, 4)).tolist() == [[0, 2, 5, 0]]
    assert label_map(maps, [0, 5], 0.0, (1, 4)).tolist() == [[0, 0, 5, 5]]


def test_maps_are_enlarged_before_the_argmax():
    maps = torch.rand(3, 4, 5, generator=torch.Generator().manual_seed(0))
    best, which = torch.nn.functional.interpolate(maps[None], (11, 17), mode="bilinear")[0].max(0)
    assert np.array_equal(label_map(maps, [1, 2, 3], 0.5, (11, 17)), (which + 1) * (best > 0.5))
