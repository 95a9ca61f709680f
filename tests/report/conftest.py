"""A SURG_HOME for all these tests, with a real sweep `main` on classes with hostile names."""

import math

import pytest

from surg.data import phantom
from surg.report import gallery
from tests.report.sweeps import FUSION_PARAMS, HOSTILE_NAMES, run_trials


@pytest.fixture(scope="session")
def shared_home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SURG_HOME", str(folder))
        patch.setattr(phantom, "CLASSES", ["background", *HOSTILE_NAMES])
        phantom.make_phantom("odd", {"train": 6, "val": 6, "test": 6})
        run_trials("main", FUSION_PARAMS)
    return folder


@pytest.fixture
def sweeps(home, shared_home, monkeypatch):
    monkeypatch.setenv("SURG_HOME", str(shared_home))
    monkeypatch.setattr(gallery, "MAX_SCORING_SECONDS", math.inf)  # even on a busy machine
    return shared_home
