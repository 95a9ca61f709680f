import pytest

from surg.data.importing import import_dataset
from surg.data.source import Options
from surg.errors import UserError


@pytest.fixture
def root(tmp_path):
    """Return a folder for a download. Its name implies no layout, year or split."""
    return tmp_path / "download"


@pytest.fixture
def load():
    def load(*paths, name="set", **options):
        return import_dataset(paths, name, Options(**options)).dataset

    return load


@pytest.fixture
def import_error(load):
    """Return a function that runs an import which must fail, and returns its message."""

    def import_error(*paths, **options):
        with pytest.raises(UserError) as caught:
            load(*paths, **options)
        return str(caught.value)

    return import_error
