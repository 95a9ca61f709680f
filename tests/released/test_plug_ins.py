"""Plug-ins that were written for release e274b21 keep working."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import TINY_OPTIONS, make_tiny, surg, surg_json

pytestmark = pytest.mark.slow

ENTRY_POINTS = """
[surg.methods]
every_hook = released_plug_ins:EveryHook

[surg.pipelines]
guessing = released_plug_ins:Guessing
"""
SPACE = """
recipe: guessing
objective: {metric: val/score, direction: maximize}
params:
  choose.x: {choices: [0.1, 0.3, 0.5]}
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """Lay the plug-ins out as pip would, and make a dataset."""
    site = tmp_path / "site-packages"
    metadata = site / "released_plug_ins-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: released-plug-ins\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    (metadata / "RECORD").write_text("released_plug_ins.py,,\n")
    shutil.copy(Path(__file__).with_name("plug_ins.py"), site / "released_plug_ins.py")
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    make_tiny()


def stored_curves(home, stage):
    manifests = [json.loads(path.read_text()) for path in home.glob("cache/*/manifest.json")]
    (entry,) = [each["entry"] for each in manifests if each["entry"]["stage"] == stage]
    return entry["curves"]


def test_a_method_is_given_every_documented_member(home):
    settings = {
        "data.task": "4-1",
        "incremental.method": "every_hook",
        "incremental.options.weight": 2,
        "rebalance.enabled": False,
    }
    options = [f"--set={key}={value}" for key, value in settings.items()]
    assert "val/miou" in surg_json("run", "surgcss", *TINY_OPTIONS, *options)["metrics"]

    last_update, _loss = stored_curves(home, "base")["loss"][-1]
    assert last_update == 3
    for earlier_steps, stage in enumerate(["incremental-1", "incremental-2"]):
        last = {name: curve[-1][1] for name, curve in stored_curves(home, stage).items()}
        assert last["loss/earlier_steps"] == earlier_steps
        assert last["loss/backward_passes"] > 0
        assert last["loss/surveyed"] > 0
        assert last["loss/drift"] > 0


def test_a_pipeline_is_run_and_its_mistakes_are_reported():
    result = surg_json("run", "guessing", "--data", "tiny", "--set", "choose.x=0.2")
    assert result["metrics"]["val/score"] == pytest.approx(90)
    refused = surg("run", "guessing", "--data", "tiny", "--set", "choose.x=-1", status=2)
    assert "choose.x must not be negative" in refused.stderr


def test_a_pipeline_is_swept(tmp_path):
    space = tmp_path / "space.yaml"
    space.write_text(SPACE)
    sweep = surg_json("sweep", space, "--data", "tiny", "--name", "guess", "--trials", 3)
    scores = {trial["params"]["choose.x"]: trial["value"] for trial in sweep["trials"]}
    assert scores == pytest.approx({0.1: 80, 0.3: 100, 0.5: 80})
