"""The smoke job's failures. test_slurm.py runs the whole job, on two nodes."""

from dataclasses import replace

import pytest
import torch

from surg.doctor import smoke
from surg.doctor.installation import examine
from surg.doctor.smoke import Reduction, judge_all_reduce, node_checks, plan_gang
from surg.errors import UserError
from surg.execution.resources import WorkerResources

HEAD, GPU_NODE = {"CPU": 0}, {"CPU": 16, "GPU": 4}
GOOD = Reduction("a", "nccl", True, 0.01)


def check(topic, gpus=0, **versions):
    checks = node_checks("node", gpus, smoke._versions() | versions, "probes/test")
    return examine({topic: checks[topic]})[topic]


@pytest.mark.parametrize(
    ("alive", "possible", "workers", "expected"),
    [
        ([HEAD, GPU_NODE, GPU_NODE], [GPU_NODE] * 8, None, (8, WorkerResources(4, 1))),
        ([HEAD], [GPU_NODE] * 8, None, (2, WorkerResources(4, 1))),
        ([HEAD], [GPU_NODE] * 8, 12, (12, WorkerResources(4, 1))),
        ([{"CPU": 4}], [{"CPU": 4}], None, (2, WorkerResources(2, 0))),
        ([{"CPU": 4, "GPU": 1}], [{"CPU": 4, "GPU": 1}], None, (1, WorkerResources(4, 1))),
    ],
)
def test_the_gang_fills_the_nodes_or_wakes_the_autoscaler(alive, possible, workers, expected):
    assert plan_gang(alive, possible, workers) == expected


def test_a_gang_that_can_never_fit_is_refused():
    with pytest.raises(UserError, match="never hold"):
        plan_gang([GPU_NODE], [GPU_NODE], 5)


@pytest.mark.parametrize(
    ("size", "started", "reductions", "state", "mend"),
    [
        (2, 1, [], "problem", "ray status"),
        (2, 2, [GOOD], "problem", "NCCL_SOCKET_IFNAME"),
        (2, 2, [GOOD, replace(GOOD, correct=False)], "problem", "NCCL_P2P_DISABLE"),
        (1, 1, [GOOD], "warning", "two or more"),
    ],
)
def test_each_failure_of_the_all_reduce_has_its_mend(size, started, reductions, state, mend):
    finding = judge_all_reduce(size, started, reductions, "cause")
    assert finding.state == state and mend in finding.mend


def test_a_gpu_that_torch_does_not_see_is_a_problem():
    finding = check("CUDA", gpus=torch.cuda.device_count() + 1)
    assert finding.state == "problem" and "driver" in finding.mend


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_working_gpu_is_named():
    assert torch.cuda.get_device_name(0) in check("CUDA", gpus=1).found


def test_another_version_than_the_drivers_is_a_problem():
    assert check("versions").state == "ok"
    finding = check("versions", torch="1.0")
    assert finding.state == "problem" and "1.0 on the driver" in finding.found


def test_a_node_must_see_what_the_driver_wrote(home):
    finding = check("shared storage")
    assert finding.state == "problem" and "SURG_STORAGE" in finding.mend
    (probe := home / "probes" / "test").mkdir(parents=True)
    (probe / "driver").write_text("hello")
    assert check("shared storage").state == "ok" and (probe / "node").read_text() == "hello"


def test_the_drivers_failures_are_all_shown_without_credentials(tmp_path, monkeypatch):
    (blocked := tmp_path / "file").touch()
    monkeypatch.setenv("SURG_STORAGE", str(blocked / "shared"))
    monkeypatch.setenv("SURG_STUDY_URL", f"postgresql://me:hunter2@/studies?host={tmp_path}")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "unknown://me:hunter2@server")
    findings = smoke.examine_cluster(None, 1)
    assert [finding.state for finding in findings.values()] == ["problem"] * 3
    assert all(finding.mend for finding in findings.values())
    assert "hunter2" not in str(findings)
