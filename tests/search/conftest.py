import shutil

import pytest

from surg.pipeline.config import PIPELINES
from tests.support import make_tiny


@pytest.fixture(scope="session")
def tiny_store(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SURG_HOME", str(tmp_path_factory.mktemp("tiny")))
        return make_tiny().folder.parent


@pytest.fixture(autouse=True)
def tiny_and_toy(home, tiny_store, monkeypatch):
    shutil.copytree(tiny_store, home / "datasets")
    monkeypatch.setitem(PIPELINES, "toy", "tests.search.toy")
