"""Sweeps on Ray's real autoscaler. As in cluster/aws.yaml, the head has no core and no GPU."""

from functools import partial

import pytest
import ray

from tests import standin
from tests.execution.clusters import autoscaling_head, connected_head
from tests.execution.watching import stage_starts, standin_arguments, start, trials_of, wait_for
from tests.support import make_tiny

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    folder = tmp_path_factory.mktemp("head")
    start_head = partial(
        autoscaling_head, folder, {"CPU": 1, "GPU": 1}, max_nodes=2, idle_seconds=8
    )
    with connected_head(folder, start_head) as head:
        yield head


@pytest.fixture(autouse=True)
def environment(head, home, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", head.address)
    monkeypatch.setenv("SURG_HOME", str(home))
    monkeypatch.setenv("SURG_STORAGE", str(tmp_path / "storage"))
    monkeypatch.setenv(standin.LOG_VARIABLE, str(tmp_path / "log"))
    make_tiny()


def worker_nodes():
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]


def test_a_sweep_grows_the_cluster_from_zero_and_lets_it_shrink(tmp_path):
    params = {"train.x": {"low": 0, "high": 1}}
    arguments = standin_arguments(tmp_path, params=params, set={"train.seconds": 2})
    assert worker_nodes() == []
    with start("surg", *arguments, "--trials", 500) as driver:
        try:
            wait_for(lambda: len({line.pid for line in stage_starts(tmp_path)}) == 2)
            assert len(worker_nodes()) == 2
            assert {line.gpus for line in stage_starts(tmp_path)} == {"0"}
            # Tune's actors reserve only memory. On a worker's node, they would keep it running.
            groups = ray.util.placement_group_table().values()
            trial_nodes = {
                group["bundles_to_node_id"][0]
                for group in groups
                if group["state"] == "CREATED" and set(group["bundles"][0]) == {"memory"}
            }
            assert trial_nodes == {ray.get_runtime_context().get_node_id()}
        finally:
            driver.terminate()
    assert "COMPLETE" in {trial.state for trial in trials_of("s")}
    wait_for(lambda: worker_nodes() == [], 60)


def test_a_request_that_no_node_can_meet_is_refused(cli, monkeypatch):
    monkeypatch.setattr("surg.execution.autoscaling.LAUNCH_SECONDS", 3)
    arguments = ["sweep", "dwf", "--data", "tiny", "--preset", "demo", "--workers", 4]
    assert "Lower --workers or add nodes" in cli(*arguments, status=2).err
    assert worker_nodes() == []


def test_a_timeout_during_the_wait_for_nodes_is_no_refusal(cli):
    arguments = ["sweep", "dwf", "--data", "tiny", "--preset", "demo", "--workers", 4]
    assert "too short" in cli(*arguments, "--timeout", 8).err
