"""The smoke job's failures. tests/execution/test_two_nodes.py runs the whole job."""

from dataclasses import replace

import pytest
import torch

from surg.doctor.checks import run_checks
from surg.doctor.smoke import check_cluster, describe_all_reduce, installed_versions, node_checks
from surg.execution.all_reduce import AllReduceResult, RankResult

GOOD = RankResult("a", "nccl", True, 0.01)


def run_node_check(topic, gpus=0, **versions):
    checks = node_checks("node", gpus, installed_versions() | versions, "probes/test")
    return run_checks({topic: checks[topic]})[topic]


@pytest.mark.parametrize(
    ("size", "started", "ranks", "state", "fix"),
    [
        (2, 1, [], "problem", "ray status"),
        (2, 2, [GOOD], "problem", "NCCL_SOCKET_IFNAME"),
        (2, 2, [GOOD, replace(GOOD, correct=False)], "problem", "NCCL_P2P_DISABLE"),
        (1, 1, [GOOD], "warning", "two or more"),
    ],
)
def test_each_failure_of_the_all_reduce_has_its_fix(size, started, ranks, state, fix):
    result = describe_all_reduce(AllReduceResult(size, started, ranks, "cause"))
    assert result.state == state and fix in result.fix


def test_a_gpu_that_torch_does_not_see_is_a_problem():
    result = run_node_check("CUDA", gpus=torch.cuda.device_count() + 1)
    assert result.state == "problem" and "driver" in result.fix


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_working_gpu_is_named():
    assert torch.cuda.get_device_name(0) in run_node_check("CUDA", gpus=1).found


def test_a_version_that_differs_from_the_drivers_is_a_problem():
    assert run_node_check("versions").state == "ok"
    result = run_node_check("versions", torch="1.0")
    assert result.state == "problem" and "1.0 on the driver" in result.found


def test_a_node_must_see_what_the_driver_wrote(home):
    result = run_node_check("shared storage")
    assert result.state == "problem" and "SURG_STORAGE" in result.fix
    probe = home / "probes" / "test"
    probe.mkdir(parents=True)
    (probe / "driver").write_text("hello")
    assert (
        run_node_check("shared storage").state == "ok" and (probe / "node").read_text() == "hello"
    )


def test_the_drivers_failures_are_all_shown_without_credentials(tmp_path, monkeypatch):
    blocked = tmp_path / "file"
    blocked.touch()
    monkeypatch.setenv("SURG_STORAGE", str(blocked / "shared"))
    monkeypatch.setenv("SURG_STUDY_URL", f"postgresql://me:hunter2@/studies?host={tmp_path}")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "unknown://me:hunter2@server")
    results = check_cluster(None, 1)
    assert [result.state for result in results.values()] == ["problem"] * 3
    assert all(result.fix for result in results.values())
    assert "hunter2" not in str(results)
