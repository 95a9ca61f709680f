import pytest

from surg.errors import UserError
from surg.execution.resources import ResourceRequest, WorkerResources, choose_worker_resources
from surg.search.resource_request import prepare_resource_request
from surg.search.space_loading import define_sweep, read_space, space_file
from tests.support import make_tiny

HEAD = {"CPU": 0}
GPU_NODE = {"CPU": 32, "GPU": 4}


@pytest.mark.parametrize(
    ("nodes", "wanted", "resources", "slots"),
    [
        ([{"CPU": 2}], ResourceRequest(), WorkerResources(2, 0), 1),
        ([{"CPU": 2}], ResourceRequest(group_size=2), WorkerResources(1, 0), 2),
        ([{"CPU": 64}, HEAD], ResourceRequest(), WorkerResources(8, 0), 8),
        ([{"CPU": 8}], ResourceRequest(concurrency=4), WorkerResources(2, 0), 4),
        ([{"CPU": 64}, GPU_NODE, GPU_NODE], ResourceRequest(), WorkerResources(4, 1), 8),
        ([HEAD, GPU_NODE], ResourceRequest(light=True), WorkerResources(1, 0.25), 16),
        ([HEAD, GPU_NODE], ResourceRequest(light=True, group_size=2), WorkerResources(4, 1), 4),
        ([{"CPU": 2, "GPU": 1}], ResourceRequest(light=True), WorkerResources(0, 0.25), 4),
        # Each GPU holds two such shares, though four GPUs add up to ten.
        ([GPU_NODE], ResourceRequest(gpu_share=0.4), WorkerResources(1, 0.4), 8),
        ([GPU_NODE], ResourceRequest(gpu_share=0.6), WorkerResources(2, 0.6), 4),
        ([GPU_NODE], ResourceRequest(gpu_share=0.1), WorkerResources(0, 0.1), 40),
        ([GPU_NODE], ResourceRequest(gpu_share=0), WorkerResources(8, 0), 4),
    ],
)
def test_workers_fit_the_cluster(nodes, wanted, resources, slots):
    assert choose_worker_resources(nodes, wanted) == resources
    assert resources.count_slots(nodes) == slots


@pytest.mark.parametrize(
    ("nodes", "wanted", "message"),
    [
        ([HEAD], ResourceRequest(), "never hold more than 0"),
        ([GPU_NODE], ResourceRequest(group_size=5), "never hold more than 4"),
        ([GPU_NODE], ResourceRequest(group_size=2, gpu_share=0.5), "whole GPU"),
        ([{"CPU": 8}], ResourceRequest(gpu_share=1), "has none"),
    ],
)
def test_impossible_requests_are_refused(nodes, wanted, message):
    with pytest.raises(UserError, match=message):
        choose_worker_resources(nodes, wanted)


@pytest.mark.parametrize(("space", "light"), [("dwf", True), ("cdl", False), ("blend", False)])
def test_only_trials_that_train_nothing_share_a_gpu(space, light):
    make_tiny()
    definition = define_sweep(read_space(space_file(space)), "tiny", "demo", {})
    assert prepare_resource_request(definition, None, None).light is light
