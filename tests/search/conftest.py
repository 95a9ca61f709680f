import shutil

import pytest

from tests.support import make_tiny, write_entry_points


@pytest.fixture(scope="session")
def tiny_store(tmp_path_factory):
    """A store that holds the dataset `tiny`. It is made once, and copied for each test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SURG_HOME", str(tmp_path_factory.mktemp("tiny")))
        return make_tiny().folder.parent


@pytest.fixture(autouse=True)
def tiny_dataset_and_toy_pipeline(home, tiny_store, tmp_path_factory, monkeypatch):
    shutil.copytree(tiny_store, home / "datasets")
    site = tmp_path_factory.mktemp("site")
    write_entry_points(site, "toy", "[surg.pipelines]\ntoy = tests.search.toy:RECIPE\n")
    monkeypatch.syspath_prepend(site)
