"""Runs the main job as a user would, from `ray job submit` to a prediction.

Where the system allows it, the job runs in a network namespace that nothing can leave.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from surg.tracking.stages import STAGES_EXPERIMENT
from surg.tracking.store import connect
from tests.support import command, make_tiny, surg

pytestmark = pytest.mark.slow

ISOLATE = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]


@pytest.fixture(scope="module")
def namespace_error():
    """Return why this system gives no network namespace, or None if it gives one."""
    if not shutil.which("unshare"):
        return "unshare is not on PATH"
    attempt = subprocess.run([*ISOLATE, "true"], capture_output=True, text=True)
    if attempt.returncode:
        return attempt.stderr.strip() or f"unshare ended with status {attempt.returncode}"
    return None


@pytest.fixture(scope="module")
def job(tmp_path_factory, namespace_error):
    """Run the job once, and return its results, its folder and an MLflow client."""
    folder = tmp_path_factory.mktemp("job")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SURG_HOME", str(folder / "home"))
        frame = folder / "frame.jpg"
        make_tiny().image(0).save(frame)
        script = [sys.executable, "-m", "tests.execution.isolated", frame, folder / "out"]
        if namespace_error:
            try:
                done = command(*script)
            finally:  # after a timeout, no namespace takes the head down with the script
                surg("cluster", "down")
        else:
            done = command(*ISOLATE, *script, "--in-namespace")
        yield json.loads(done.stdout) | {"folder": folder, "client": connect()}


def test_nothing_tries_to_reach_beyond_loopback(job, namespace_error):
    if namespace_error:
        pytest.skip(f"counting attempts to leave needs a network namespace: {namespace_error}")
    assert job["attempts"] == 0


def test_nothing_listens_beyond_loopback(job):
    assert job["listeners"] == []


def test_the_head_requires_its_token_and_leaves_no_process(job):
    assert job["without_token"] == 401
    assert job["survivors"] == []


def test_a_job_shows_progress_and_a_later_command_extends_it(job):
    assert "Trial 0 leads" in job["job"]
    assert "4 complete" in job["job"]
    trials = job["sweep"]["trials"]
    first, *later = trials
    assert [(trial["number"], trial["state"]) for trial in trials] == [
        (n, "COMPLETE") for n in range(6)
    ]
    assert first["params"] == {"fuse.mode": "weighted", "fuse.top_k": 0.1, "fuse.lambda": 0.01}
    assert "base" in first["computed"]
    assert all(trial["computed"] == ["fuse", "evaluate"] for trial in later)
    assert job["sweep"]["best"]["value"] == max(trial["value"] for trial in trials)


def test_mlflow_has_each_trial_and_each_shared_stage_once(job):
    client, sweep = job["client"], job["sweep"]
    for trial in sweep["trials"]:
        run = client.get_run(trial["mlflow_run_id"])
        assert run.info.experiment_id == job["experiment"]["experiment"]["experiment_id"]
        assert run.data.tags["mlflow.parentRunId"] == sweep["mlflow_run_id"]
        assert (run.info.status, run.data.metrics["val/miou"]) == ("FINISHED", trial["value"])
        assert float(run.data.params["fuse.top_k"]) == trial["params"]["fuse.top_k"]
        assert "val/iou/hook" in run.data.metrics
    files = Path(client.download_artifacts(run.info.run_id, "", str(job["folder"])))
    recipe = yaml.safe_load((files / "recipe.yaml").read_text())
    assert recipe["fuse"]["mode"] == trial["params"]["fuse.mode"]
    assert (files / "overlays.jpg").is_file()
    assert [path.name for path in (files / "checkpoint").iterdir()] == ["head.safetensors"]
    base = run.data.tags["stage.base"]
    assert len(client.get_metric_history(base, "loss")) == 30
    assert len(client.list_artifacts(base, "checkpoint")) == 2
    stages = client.search_runs([client.get_experiment_by_name(STAGES_EXPERIMENT).experiment_id])
    names = [stage.data.tags["stage"] for stage in stages]
    assert len(names) == len(set(names))


def test_the_winner_is_promoted_and_predicts(job):
    assert job["promoted"]["trial"] == job["sweep"]["best"]["number"]
    assert "test/miou" in job["promoted"]["metrics"]
    assert list((job["folder"] / "out").rglob("frame.png"))
