import pytest

from surg.errors import UserError
from surg.search.define import define_sweep, read_space, space_file
from surg.search.execution.demand import prepare_demand
from surg.search.execution.shape import Demand, Shape, choose_shape
from tests.support import make_tiny

HEAD, GPU_NODE = {"CPU": 0}, {"CPU": 32, "GPU": 4}


@pytest.mark.parametrize(
    ("nodes", "demand", "shape", "slots"),
    [
        ([{"CPU": 2}], Demand(), Shape(2, 0), 1),
        ([{"CPU": 2}], Demand(gang=2), Shape(1, 0), 2),
        ([{"CPU": 64}, HEAD], Demand(), Shape(8, 0), 8),
        ([{"CPU": 8}], Demand(concurrency=4), Shape(2, 0), 4),
        ([{"CPU": 64}, GPU_NODE, GPU_NODE], Demand(), Shape(4, 1), 8),
        ([HEAD, GPU_NODE], Demand(light=True), Shape(1, 0.25), 16),
        ([HEAD, GPU_NODE], Demand(light=True, gang=2), Shape(4, 1), 4),
        ([{"CPU": 2, "GPU": 1}], Demand(light=True), Shape(0, 0.25), 4),
        ([GPU_NODE], Demand(gpu_share=0), Shape(8, 0), 4),
    ],
)
def test_workers_fit_the_cluster(nodes, demand, shape, slots):
    assert choose_shape(nodes, demand) == shape
    assert shape.slots(nodes) == slots


@pytest.mark.parametrize(
    ("nodes", "demand", "message"),
    [
        ([HEAD], Demand(), "never hold more than 0"),
        ([GPU_NODE], Demand(gang=5), "never hold more than 4"),
        ([GPU_NODE], Demand(gang=2, gpu_share=0.5), "whole GPU"),
        ([{"CPU": 8}], Demand(gpu_share=1), "has none"),
    ],
)
def test_impossible_requests_are_refused(nodes, demand, message):
    with pytest.raises(UserError, match=message):
        choose_shape(nodes, demand)


@pytest.mark.parametrize(("space", "light"), [("dwf", True), ("cdl", False), ("blend", False)])
def test_only_trials_that_train_nothing_are_packed(space, light):
    make_tiny()
    definition = define_sweep(read_space(space_file(space)), "tiny", "demo", {})
    assert prepare_demand(definition, None, None).light is light
