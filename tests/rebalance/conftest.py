import pytest

from surg.data.store.frames import Frames, decode_dataset
from tests.continual.toys import SIZE, store_toy


@pytest.fixture
def frames_from(tmp_path):
    """Images and masks, shaped like the toy's → decoded frames."""

    def decode(images, masks):
        name = f"toy{len(list(tmp_path.glob('*.arrow')))}"
        decode_dataset(store_toy(name, images, masks), SIZE, None, tmp_path / f"{name}.arrow")
        return Frames(tmp_path / f"{name}.arrow")

    return decode
