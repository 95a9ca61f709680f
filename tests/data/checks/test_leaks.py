import numpy as np
from PIL import Image

from surg.data.checks.leaks import Leak, find_leaked_frames, find_leaks, rows_seen_in_training
from surg.data.readers.pictures import encode
from surg.data.store.catalog import LabelledFrame, write_dataset
from surg.data.store.dataset import UNUSED
from tests.data.expected import LEFT, RIGHT, draw_image, draw_mask


def test_a_leak_is_a_key_in_several_splits():
    keys = ["a", "b", "a", "b", "a", "a"]
    splits = ["train", "train", "val", "train", "train", UNUSED]
    assert find_leaks(keys, splits) == [Leak([0, 2, 4, 5], {"train": [0, 4], "val": [2]})]


def test_frames_without_a_key_or_a_split_cannot_leak():
    assert find_leaks([None, None], ["train", "val"]) == []
    assert find_leaks(["a", "a", "a"], ["train", None, UNUSED]) == []


def test_only_copies_of_training_frames_count_as_seen():
    keys = ["a", "b", "b", "a", "a", "c", "c"]
    splits = ["test", "train", "val", "train", "val", "val", "test"]
    assert rows_seen_in_training(keys, splits) == [0, 2, 4]


def frame(name, split, shade, region):
    mask = draw_mask([(region, 1)])
    return LabelledFrame(
        name=name,
        video=name,
        source="clinic",
        split=split,
        image=encode(Image.fromarray(draw_image(shade)), "PNG"),
        mask=encode(Image.fromarray(mask), "PNG"),
    )


def test_another_dataset_leaks_frames_that_were_renamed_or_relabelled():
    classes, nowhere = ["background", "hook"], np.s_[0:0, 0:0]
    trained = [
        frame("a", "train", 10, LEFT),
        frame("b", "train", 20, LEFT),
        frame("empty", "train", 30, nowhere),
        frame("c", "val", 40, LEFT),
    ]
    held_out = [
        frame("renamed", "val", 10, LEFT),
        frame("b", "test", 20, RIGHT),
        frame("empty", "val", 30, nowhere),
        frame("c", "val", 40, LEFT),
        frame("a", "val", 50, LEFT),
    ]
    dataset = write_dataset("one", classes, trained)
    other = write_dataset("other", classes, held_out)
    assert find_leaked_frames(dataset, None, other, None) == ["renamed", "b"]
