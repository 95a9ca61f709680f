"""Fixtures for every test that needs a promoted model. They share one home, made once."""

import pytest

from surg.cli.main import app
from surg.cli.output import run_reporting_mistakes
from surg.data.store.catalog import open_dataset
from surg.inference.bundle import open_bundle
from surg.registry.listing import save_copy
from surg.registry.versions import BUNDLE_PATH
from surg.search.winner import promote_sweep
from tests.registry.sweeps import ROSIS, fill_sweep, frames_of
from tests.support import make_tiny


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shelf")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SURG_HOME", str(folder / "home"))
        make_tiny()
        fill_sweep("main")
        promote_sweep("main")
        save_copy("main", folder / "surgcss")
    return folder


@pytest.fixture
def promoted_home(home, shelf, monkeypatch):
    """Switch to the shared home, in which the sweep `main` has been promoted."""
    monkeypatch.setenv("SURG_HOME", str(shelf / "home"))
    return shelf / "home"


@pytest.fixture
def model(shelf):
    return shelf / "surgcss"


@pytest.fixture
def text_model(shelf, promoted_home):
    if not (shelf / "rosis").exists():
        fill_sweep("text", [{}], recipe="rosis", values=ROSIS, objective="val/challenge_iou")
        promote_sweep("text")
        save_copy("text", shelf / "rosis")
    return shelf / "rosis"


@pytest.fixture(scope="session")
def segmenter(shelf):
    return open_bundle(shelf / "surgcss" / BUNDLE_PATH)


@pytest.fixture
def frames(promoted_home):
    return frames_of(open_dataset("tiny"), "test")


@pytest.fixture
def cli(capsys):
    """The real commands, without the seconds that a new process spends on imports."""

    def run(*words, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            run_reporting_mistakes(lambda: app(list(map(str, words))))
        output = capsys.readouterr()
        assert ended.value.code == status, output
        return output

    return run
