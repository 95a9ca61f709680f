import pytest

from surg.data.store.frames import Frames, decode_dataset
from tests.continual.toys import SIZE, store_toy


@pytest.fixture
def frames_from(tmp_path):
    """Return a function that stores and decodes images and masks like those of `toy_pixels`."""

    def decode(images, masks):
        name = f"toy{len(list(tmp_path.glob('*.arrow')))}"
        decode_dataset(store_toy(name, images, masks), SIZE, None, tmp_path / f"{name}.arrow")
        return Frames(tmp_path / f"{name}.arrow")

    return decode
