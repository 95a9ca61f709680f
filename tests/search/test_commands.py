from surg.search.record import open_sweep
from tests.support import TINY_OPTIONS, command, surg, surg_json


def test_the_joint_script_searches_and_confirms_on_ray_and_status_agrees():
    options = [*TINY_OPTIONS, "--name", "j", "--trials", 8, "--confirm", 1, "--repeats", 1]
    printed = command("sweeps/joint_search.py", *options).stdout
    assert "Confirmation: val/miou" in printed
    summary = surg_json("status", "j")
    first, *later = summary["trials"]
    assert [trial["state"] for trial in summary["trials"]] == ["COMPLETE"] * 8
    assert "base" in first["computed"] and not any("base" in t["computed"] for t in later)
    assert any(set(trial["computed"]) <= {"fuse", "evaluate"} for trial in later)
    leader = summary["confirmation"]["ranking"][0]
    assert leader["number"] == summary["best"]["number"]
    assert "base" in leader["reseeded"] and "data" not in leader["reseeded"]
    assert all(rerun["mlflow_run_id"] for rerun in leader["reruns"])
    assert "would run 0 trials." in surg("sweep", "joint", *options, "--dry-run").stdout
    assert len(open_sweep("j").trials()) == 8
