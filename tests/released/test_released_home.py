"""A home made by release e274b21 keeps working, and gives that release's answers.

These tests use only the commands and the documented Python API, as that release's users do.
They share one home, and hold in any order.
"""

import csv
import json

import numpy as np
import pytest
from PIL import Image

import surg
from tests.released.archive import (
    ANSWERS,
    FRAME,
    assert_same_labels,
    continue_sweep,
    read_frame,
    unpack_home,
)
from tests.support import surg as run_surg
from tests.support import surg_json

pytestmark = pytest.mark.slow

SCORE_TOLERANCE = 0.05  # in points, as for promotion


@pytest.fixture(scope="module")
def shared_home(tmp_path_factory):
    return unpack_home(tmp_path_factory.mktemp("released") / "home")


@pytest.fixture(autouse=True)
def home(shared_home, monkeypatch):
    monkeypatch.setenv("SURG_HOME", str(shared_home))
    return shared_home


@pytest.fixture
def unused_home(home, tmp_path, monkeypatch):
    """A home of the test's own, to which no other test has added anything."""
    monkeypatch.setenv("SURG_HOME", str(unpack_home(tmp_path / "unused")))


def assert_includes(found, recorded, where="answer"):
    """Compare JSON values. Later releases may add keys."""
    if isinstance(recorded, dict):
        for key, value in recorded.items():
            assert key in found, f"{where}.{key}"
            assert_includes(found[key], value, f"{where}.{key}")
    elif isinstance(recorded, list):
        assert len(found) == len(recorded), where
        for index, value in enumerate(recorded):
            assert_includes(found[index], value, f"{where}[{index}]")
    elif isinstance(recorded, float):
        assert found == pytest.approx(recorded, nan_ok=True), where
    else:
        assert found == recorded, where


def stored_trials(sweep):
    return ANSWERS["status"][sweep]["trials"]


def without(mapping, *keys):
    return {key: value for key, value in mapping.items() if key not in keys}


@pytest.mark.usefixtures("unused_home")
def test_everything_is_listed_as_the_release_listed_it():
    assert_includes(surg_json("data", "list")["datasets"], ANSWERS["datasets"])
    assert_includes(surg_json("models", "list")["versions"], ANSWERS["versions"])
    assert_includes(surg_json("models", "show", "finished"), ANSWERS["models"]["finished"])

    sweeps = {sweep["name"]: sweep for sweep in surg_json("status")["sweeps"]}
    assert sweeps.keys() == ANSWERS["status"].keys()
    for name, recorded in ANSWERS["status"].items():
        # The wording of verdicts is free to change.
        assert_includes(sweeps[name], without(recorded, "verdict", "test_verdicts"), name)
        assert_includes(sweeps[name]["verdict"], without(recorded["verdict"], "text"), name)

    cached = surg_json("cache", "status")["stages"]
    for stage, recorded in ANSWERS["cache"]["stages"].items():
        assert cached[stage]["entries"] == recorded["entries"], stage


@pytest.mark.parametrize("sweep", ["finished", "interrupted", "prompted"])
def test_a_sweep_is_reported(sweep, tmp_path):
    page = surg.write_report(sweep, tmp_path / "report.html")
    assert page.mlflow_run_id == ANSWERS["status"][sweep]["mlflow_run_id"]
    assert sweep in (tmp_path / "report.html").read_text()

    surg.write_report(sweep, tmp_path / "trials.csv")
    with (tmp_path / "trials.csv").open() as table:
        values = {int(row["number"]): row["value"] for row in csv.DictReader(table)}
    for trial in stored_trials(sweep):
        if trial["state"] == "COMPLETE":
            assert float(values[trial["number"]]) == pytest.approx(trial["value"])


@pytest.mark.parametrize("model", ANSWERS["labels"])
def test_a_stored_model_gives_the_same_labels(model):
    (labels,) = surg.load_model(f"models:/{model}/1", "cpu").segment([read_frame()])
    assert_same_labels(labels, ANSWERS["labels"][model])


def test_a_stored_model_answers_a_prompt(tmp_path):
    recorded, out = ANSWERS["prompt"], tmp_path / "out"
    found = surg_json("predict", "prompted", FRAME, "--prompt", recorded["text"], "--out", out)
    assert found["existence"] == pytest.approx(recorded["existence"], abs=1e-3)
    with Image.open(out / "labels" / FRAME.name) as labels:
        assert_same_labels(np.asarray(labels), recorded["labels"])


@pytest.mark.parametrize("sweep", ANSWERS["models"])
def test_a_promoted_trial_is_packaged_again_with_the_same_results(sweep):
    recorded = ANSWERS["models"][sweep]
    assert not surg.promote(sweep, trial=recorded["trial"], alias="same").new_version

    promoted = surg.promote(sweep, trial=recorded["trial"], model=f"{sweep}-again")
    metrics = {name: promoted.metrics[name] for name in recorded["metrics"]}
    assert metrics == pytest.approx(recorded["metrics"], abs=SCORE_TOLERANCE)
    (labels,) = surg.load_model(promoted.uri, "cpu").segment([read_frame()])
    assert_same_labels(labels, ANSWERS["labels"][sweep])


@pytest.mark.parametrize("sweep", ["finished", "interrupted", "prompted"])
def test_a_trial_that_was_never_promoted_keeps_its_scores(sweep):
    trial = stored_trials(sweep)[1]
    assert trial["number"] != ANSWERS["models"].get(sweep, {}).get("trial")
    promoted = surg.promote(sweep, trial=trial["number"], alias="challenger")
    assert promoted.new_version
    assert ANSWERS["status"][sweep]["objective"]["metric"] in promoted.metrics
    for name in promoted.metrics.keys() & trial["metrics"].keys():
        assert promoted.metrics[name] == pytest.approx(trial["metrics"][name], abs=SCORE_TOLERANCE)


@pytest.mark.parametrize(("sweep", "recipe"), [("finished", "surgcss"), ("prompted", "rosis")])
def test_the_cached_stages_are_reused(sweep, recipe):
    options = [word for word in ANSWERS["commands"][sweep] if word.startswith("--set=")]
    options += [
        f"--set={key}={json.dumps(value)}"
        for key, value in stored_trials(sweep)[0]["params"].items()
    ]
    result = surg_json("run", recipe, "--data", "bars", "--preset", "demo", *options)
    assert result["computed"] == []


def test_the_finished_sweep_is_extended():
    stored = stored_trials("finished")
    *earlier, added = continue_sweep("finished", len(stored) + 1)["trials"]
    assert_includes(earlier, stored)
    assert added["state"] == "COMPLETE"
    assert added["params"] not in [trial["params"] for trial in stored]


def test_the_interrupted_sweep_is_resumed():
    stored = stored_trials("interrupted")
    assert "WAITING" in [trial["state"] for trial in stored]
    trials = continue_sweep("interrupted", len(stored))["trials"]
    assert [trial["state"] for trial in trials] == ["COMPLETE"] * len(stored)
    for trial, before in zip(trials, stored, strict=True):
        assert trial["params"] == before["params"]
        assert before["value"] in (None, trial["value"])


@pytest.mark.usefixtures("unused_home")
def test_a_stored_model_is_taught_from_its_memory_alone():
    run_surg("cache", "prune", "--all")
    short = ["incremental.max_updates=20", "blend.samples=16", "rebalance.max_updates=60"]
    settings = [f"--set={each}" for each in [*short, "precision=float32"]]
    sources = ["--from", "models:/finished@champion", "--data", "clipper", "--eval-data", "bars"]
    metrics = surg_json("run", "surgcss", *sources, "--preset", "demo", *settings)["metrics"]

    parent = ANSWERS["models"]["finished"]["metrics"]
    for name in ("hook", "grasper", "scissors"):
        before = metrics[f"val/iou/{name}_before_teaching"]
        assert before == pytest.approx(parent[f"val/iou/{name}"], abs=SCORE_TOLERANCE)
    assert metrics["val/iou/clipper"] > 30
    assert metrics["val/miou_old"] > 30
