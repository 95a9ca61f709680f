import pytest

from surg.data.importing import import_dataset
from surg.data.source import Options
from surg.errors import UserError


@pytest.fixture
def root(tmp_path):
    """A folder for a download, whose name tells nothing."""
    return tmp_path / "download"


@pytest.fixture
def load():
    def load(*paths, name="set", **options):
        return import_dataset(paths, name, Options(**options)).dataset

    return load


@pytest.fixture
def refusal(load):
    """The message with which an import is refused."""

    def refusal(*paths, **options):
        with pytest.raises(UserError) as caught:
            load(*paths, **options)
        return str(caught.value)

    return refusal
