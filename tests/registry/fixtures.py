"""Fixtures for every test that needs a promoted model. They share one home, made once."""

import shutil

import pytest

from surg.cli.main import app
from surg.cli.output import run_with_error_handling
from surg.data.store.catalog import open_dataset
from surg.inference.bundle import open_bundle
from surg.registry.listing import save_copy
from surg.registry.versions import BUNDLE_PATH
from surg.search.trial_promotion import promote_sweep
from tests.registry.sweeps import ROSIS, frames_of, run_sweep_in_process
from tests.support import make_tiny


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """Return a folder with the shared home, and saved copies of its models."""
    folder = tmp_path_factory.mktemp("shared_folder")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SURG_HOME", str(folder / "home"))
        make_tiny()
        run_sweep_in_process("main")
        promote_sweep("main")
        save_copy("main", folder / "surgcss")
    return folder


@pytest.fixture
def promoted_home(home, shared_folder, monkeypatch):
    """Switch to the shared home, in which the sweep `main` has been promoted."""
    monkeypatch.setenv("SURG_HOME", str(shared_folder / "home"))
    return shared_folder / "home"


@pytest.fixture
def without_cache(promoted_home):
    """Hide the shared home's stage cache during the test."""
    cache = promoted_home / "cache"
    hidden = cache.rename(promoted_home / "hidden-cache")
    yield
    shutil.rmtree(cache, ignore_errors=True)
    hidden.rename(cache)


@pytest.fixture
def model(shared_folder):
    return shared_folder / "surgcss"


@pytest.fixture
def text_model(shared_folder, promoted_home):
    if not (shared_folder / "rosis").exists():
        run_sweep_in_process(
            "text", [{}], recipe="rosis", values=ROSIS, objective="val/challenge_iou"
        )
        promote_sweep("text")
        save_copy("text", shared_folder / "rosis")
    return shared_folder / "rosis"


@pytest.fixture(scope="session")
def segmenter(shared_folder):
    return open_bundle(shared_folder / "surgcss" / BUNDLE_PATH)


@pytest.fixture
def frames(promoted_home):
    return frames_of(open_dataset("tiny"), "test")


@pytest.fixture
def cli(capsys):
    """Return a function that runs a command in this process, which saves the imports' time."""

    def run(*words, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            run_with_error_handling(lambda: app(list(map(str, words))))
        output = capsys.readouterr()
        assert exit_info.value.code == status, output
        return output

    return run
