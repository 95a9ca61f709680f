import pytest

from surg.data.frames import Frames, decode_dataset
from surg.rebalance.scenes import Scenes
from tests.backgrounds.scenery import BASE_STEP, SIZE, scenery, store


@pytest.fixture
def dataset():
    return store("scenery", *scenery())


@pytest.fixture
def scenes(dataset, tmp_path):
    decode_dataset(dataset, SIZE, None, tmp_path / "frames.arrow")
    return Scenes(Frames(tmp_path / "frames.arrow"), BASE_STEP, 0.03)
