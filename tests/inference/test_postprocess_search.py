"""The search takes the post-processing that repairs a model's errors, and no other."""

import numpy as np
import pytest
import torch

from surg.data.store.frames import Frames, decode_dataset
from surg.inference.postprocess_search import PostprocessChoices, choose_postprocessor
from surg.models.postprocess import Postprocessor
from tests.continual.toys import SPLITS, store_toy

CELLS = (24, 32)
CHANNELS = (0, 2, 1, 3)  # not in the order of the class ids
NOTHING = Postprocessor(thresholds=(0, 0, 0))


def cells_with(*boxes):
    """Return class ids. Each box is a class id, a top row and a left column."""
    cells = np.zeros(CELLS, np.uint8)
    for class_id, top, left in boxes:
        cells[top : top + 8, left : left + 8] = class_id
    return cells


APART = cells_with((1, 2, 2), (2, 2, 20))
TOUCHING = cells_with((1, 2, 2), (2, 2, 10))


@pytest.fixture
def choose(tmp_path):
    def run(truth, predicted, margin=8.0, **choices):
        """Search on two frames. `truth` and `predicted` are cells, for both or for each."""
        cells = np.zeros((len(SPLITS), *CELLS), np.uint8)
        cells[np.array(SPLITS) == "val"] = truth
        masks = cells.repeat(4, 1).repeat(4, 2)
        dataset = store_toy("toy", np.stack([masks] * 3, -1), masks)
        decode_dataset(dataset, masks.shape[1:], None, tmp_path / "frames")
        predicted = np.broadcast_to(predicted, (2, *CELLS))
        logits = np.stack([margin * (predicted == class_id) for class_id in CHANNELS], 1)
        return choose_postprocessor(
            lambda rows: torch.from_numpy(logits).float(),
            Frames(tmp_path / "frames"),
            CHANNELS,
            PostprocessChoices(**choices),
        )

    return run


def with_confused_tip(cells):
    predicted = cells.copy()
    predicted[2:10, 2:4] = 2
    return predicted


def test_it_votes_where_separate_objects_are_partly_confused(choose):
    assert choose(APART, with_confused_tip(APART)) == Postprocessor(thresholds=(0, 0, 0), vote=True)


def test_it_does_not_vote_where_classes_touch(choose):
    assert choose(TOUCHING, with_confused_tip(TOUCHING)) == NOTHING


def test_it_drops_specks(choose):
    predicted = APART.copy()
    predicted[20, 5:7] = 3  # 0.26% of the frame
    assert choose(APART, predicted) == Postprocessor(thresholds=(0, 0, 0), min_area=0.005)


def test_it_sets_a_threshold_for_a_class_with_unsure_false_alarms(choose):
    truth = np.stack([APART, cells_with((1, 2, 2))])
    margin = np.where(truth == APART, 8.0, 1.5)  # a probability of 0.6
    assert choose(truth, APART, margin) == Postprocessor(thresholds=(0.7, 0, 0))


def test_a_class_that_validation_lacks_is_not_suppressed(choose):
    truth = cells_with((1, 2, 2))
    assert choose(truth, APART, np.where(truth == APART, 8.0, 1.5)) == NOTHING


def test_given_choices_are_kept_even_if_they_do_harm(choose):
    chosen = choose(TOUCHING, TOUCHING, vote=True, min_area=0.3, threshold=0.2)
    assert chosen == Postprocessor(thresholds=(0.2, 0.2, 0.2), vote=True, min_area=0.3)
