import pytest

from surg.data.store.frames import Frames, decode_dataset
from surg.rebalance.base_frames import BaseFrames
from tests.rebalance.backgrounds.scenery import BASE_STEP, SIZE, scenery, store


@pytest.fixture
def dataset():
    return store("scenery", *scenery())


@pytest.fixture
def scenes(dataset, tmp_path):
    decode_dataset(dataset, SIZE, None, tmp_path / "frames.arrow")
    return BaseFrames(Frames(tmp_path / "frames.arrow"), BASE_STEP, 0.03)
