import os
from pathlib import Path

import pytest

from surg.search.execution.cluster import LEAN_TUNE_AND_TRAIN, LOOPBACK_ONLY

# Importing surg has silenced the libraries. Ray reads these too when a test imports it.
os.environ.update(LOOPBACK_ONLY | LEAN_TUNE_AND_TRAIN)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No test sees the user's state, cluster or tracking server."""
    monkeypatch.setenv("SURG_HOME", str(tmp_path / "home"))
    for name in (
        "RAY_ADDRESS",
        "RAY_API_SERVER_ADDRESS",
        "MLFLOW_TRACKING_URI",
        "SURG_STORAGE",
        "SURG_STUDY_URL",
    ):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("SURG_TEST_DATA"):
        pytest.skip("SURG_TEST_DATA does not name the folder of real frames")
    return Path(os.environ["SURG_TEST_DATA"]).resolve()
