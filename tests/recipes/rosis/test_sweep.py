"""A test of the prompt sweep on Ray, through to a promoted model that takes free text."""

import json

import pytest
import yaml
from PIL import Image
from typer.testing import CliRunner

from surg.cli.main import app
from surg.engine.yaml_files import read_yaml
from surg.search.space_loading import space_file
from tests.rosis.bars import TINY
from tests.support import surg_json

pytestmark = pytest.mark.slow

PREDICT_STAGES = {"predict-name", "predict-description", "predict-location"}


def in_process(*arguments):
    """Run a surg command in this process, and return its JSON output."""
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def test_a_retrained_trial_is_promoted_and_answers_a_prompt(bars, tmp_path):
    configurations = [
        {"train.kinds": ["name", "location"]},
        {"predict.name": "The {name} in the picture"},
        {"combine.threshold": 0.3},
    ]
    space = read_yaml(space_file("prompt")) | {"set": TINY, "configurations": configurations}
    (file := tmp_path / "prompt.yaml").write_text(yaml.safe_dump(space, sort_keys=False))
    options = ["--data", "bars", "--preset", "demo", "--name", "words", "--concurrency", 1]
    trials = surg_json("sweep", file, *options, "--trials", 4)["trials"]
    assert [trial["state"] for trial in trials] == ["COMPLETE"] * 4
    baseline, retrained, reworded, combined = (set(trial["computed"]) for trial in trials)
    assert baseline == {"data", "train", *PREDICT_STAGES, "combine", "evaluate"}
    assert retrained == baseline - {"data", "predict-description"}
    assert reworded == baseline - {"data", "train", "predict-location"}
    assert combined - {"evaluate"} == {"combine"}

    promoted = in_process("promote", "words", "--trial", 1)
    assert promoted["metrics"]["val/isi_iou"] == trials[1]["value"]
    bars.image(0).save(frame := tmp_path / "frame.jpg")
    out, prompt = tmp_path / "found", "the hook on the left top"
    found = in_process("predict", promoted["uri"], frame, "--prompt", prompt, "--out", out)
    assert list(found["seen"]) == [prompt]
    assert 0 < found["existence"] < 1
    with Image.open(out / "labels" / "frame.png") as mask:
        assert mask.size == (128, 64)
