import pytest

from surg.data.store.frames import Frames, decode_dataset
from tests.continual.toys import SIZE, ToyTrainer, store_toy, toy_pixels


@pytest.fixture(scope="session")
def frames(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SURG_HOME", str(folder))
        decode_dataset(store_toy("toy", *toy_pixels()), SIZE, None, folder / "frames.arrow")
    return Frames(folder / "frames.arrow")


@pytest.fixture(scope="session")
def trainer(frames):
    return ToyTrainer(frames)
