"""One home for the folder. Its sweep `main` really ran, on classes with hostile names."""

import math

import pytest

from surg.data import phantom
from surg.report import gallery
from tests.report.sweeps import FUSIONS, HOSTILE, run_trials


@pytest.fixture(scope="session")
def shared_home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SURG_HOME", str(folder))
        patch.setattr(phantom, "CLASSES", ["background", *HOSTILE])
        phantom.make_phantom("odd", {"train": 6, "val": 6, "test": 6})
        run_trials("main", FUSIONS)
    return folder


@pytest.fixture
def sweeps(home, shared_home, monkeypatch):
    monkeypatch.setenv("SURG_HOME", str(shared_home))
    monkeypatch.setattr(gallery, "SECONDS_FOR_FRAMES", math.inf)  # all frames, however busy
    return shared_home
