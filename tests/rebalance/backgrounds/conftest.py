import pytest

from surg.data.store.frames import Frames, decode_dataset
from surg.rebalance.base_frames import BaseFrames
from tests.rebalance.backgrounds.toys import BASE_STEP, SIZE, store, toy_frames


@pytest.fixture
def dataset():
    return store("toy", *toy_frames())


@pytest.fixture
def base_frames(dataset, tmp_path):
    decode_dataset(dataset, SIZE, None, tmp_path / "frames.arrow")
    return BaseFrames(Frames(tmp_path / "frames.arrow"), BASE_STEP, 0.03)
