import os
from pathlib import Path

import pytest

from surg.execution.cluster import LEAN_TUNE_AND_TRAIN
from surg.execution.local import LOCAL_HEAD

pytest_plugins = ["tests.registry.fixtures"]

# Importing surg has silenced the libraries. Ray reads these too when a test imports it.
os.environ.update(LOCAL_HEAD | LEAN_TUNE_AND_TRAIN)
os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side, on models too small for more


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Hide the user's cluster and stores from every test, and any that MLflow left set."""
    ray = ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")
    for name in (
        *ray,
        "MLFLOW_TRACKING_URI",
        "MLFLOW_REGISTRY_URI",
        "SURG_STORAGE",
        "SURG_STUDY_URL",
    ):
        os.environ.pop(name, None)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SURG_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("SURG_TEST_DATA"):
        pytest.skip("SURG_TEST_DATA does not name the folder of real frames")
    return Path(os.environ["SURG_TEST_DATA"]).resolve()
