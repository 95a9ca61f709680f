import itertools
import re
import warnings
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from surg.errors import UserError
from surg.execution.task import Outcome
from surg.progress import ignore_progress
from surg.search.driver import Budget, Driver
from surg.search.record import open_as_driver
from surg.search.resource_request import prepare_resource_request
from surg.search.space import BUILT_IN_SPACES, Parameter, combinations, extreme_configurations
from surg.search.space_loading import define_sweep, read_space, space_file
from surg.search.strategy.sampling import SpaceSampler
from tests.search.toy import define, distinct, drive, fake_outcome

UNIT_RANGE = {"low": 0, "high": 1}
FINITE = {
    "knobs.kind": {"choices": ["plain", "deep"]},
    "knobs.depth": {"low": 1, "high": 3, "when": {"knobs.kind": "deep"}},
    "knobs.b": {"low": 0.1, "high": 0.55, "step": 0.2},
}
STRATEGIES = [
    {"sampler": "grid"},
    {"sampler": "random"},
    {"sampler": "tpe"},
    {"sampler": "tpe", "cost_aware": True},
]


@pytest.mark.parametrize("workers", [1, 5])
@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
def test_a_finite_space_is_covered_once_across_a_crash_and_then_ends(strategy, workers):
    definition = define(params=FINITE, **strategy)
    drive(definition, 100, workers=workers, crash_after=4)
    trials = drive(definition, 100, workers=workers).trials()
    kinds = [{"knobs.kind": "plain"}] + [
        {"knobs.kind": "deep", "knobs.depth": d} for d in (1, 2, 3)
    ]
    expected = [kind | {"knobs.b": b} for kind in kinds for b in (0.1, 0.3, 0.5)]
    assert sorted((trial.params for trial in trials), key=str) == sorted(expected, key=str)
    assert {trial.state for trial in trials} == {"COMPLETE"}


def test_a_grid_runs_in_order_after_the_baseline_and_the_listed_configurations():
    definition = define(
        params={"knobs.depth": {"low": 1, "high": 4}},
        sampler="grid",
        baseline={"knobs.depth": 3},
        configurations=[{"knobs": {"depth": 9}}, {"knobs.depth": 3}],
    )
    assert [t.params["knobs.depth"] for t in drive(definition).trials()] == [3, 9, 1, 2, 4]


def test_a_value_that_is_stated_and_one_that_is_implied_are_one_configuration():
    definition = define(configurations=[{"knobs.a": 0.5}, {"knobs.a": 1}, {"knobs.a": 1.0}])
    assert [trial.params for trial in drive(definition).trials()] == [{}, {"knobs.a": 1.0}]


def test_keys_may_be_nested_as_in_a_recipe():
    nested = {"knobs": {key.removeprefix("knobs."): each for key, each in FINITE.items()}}
    assert define(params=nested) == define(params=FINITE)


def test_choices_may_be_lists():
    definition = define(params={"knobs.size": {"choices": [[1, 1], [2, 3]]}})
    assert [t.params["knobs.size"] for t in drive(definition, 5).trials()] == [[1, 1], [2, 3]]


@pytest.mark.parametrize("sampler, trials", [("tpe", 40), ("gp", 14)])
def test_model_based_samplers_converge_on_the_best_value(sampler, trials):
    def late_error(sampler):
        record = drive(
            define(params={"knobs.a": UNIT_RANGE}, sampler=sampler), trials, name=sampler
        )
        late = record.trials()[-trials // 4 :]
        return sum(abs(trial.params["knobs.a"] - 0.3) for trial in late)

    assert late_error(sampler) < late_error("random") / 2


def test_minimising_reverses_the_sampler_and_the_ranking():
    objective = {"metric": "val/miou", "direction": "minimize"}
    record = drive(define(params={"knobs.a": UNIT_RANGE}, objective=objective), 40)
    assert record.best().value == min(trial.value for trial in record.trials())
    assert sum(trial.params["knobs.a"] > 0.75 for trial in record.trials()[-20:]) > 12


def test_the_seed_decides_the_proposals_and_an_extension_repeats_none():
    def run(name, seed, trials):
        definition = define(
            params={"knobs.a": UNIT_RANGE}, sampler="random", overrides={"seed": seed}
        )
        return [trial.params for trial in drive(definition, trials, name=name).trials()]

    assert run("one", 0, 5) == run("two", 0, 5) != run("three", 1, 5)
    longer = run("one", 0, 10)
    assert longer[:5] == run("two", 0, 5) and len({str(params) for params in longer}) == 10


def test_failures_do_not_count_and_are_not_repeated():
    def work(task):
        return Outcome(error="injected") if task.values["knobs.depth"] == 2 else fake_outcome(task)

    definition = define(params={"knobs.depth": {"low": 1, "high": 4}}, sampler="grid")
    drive(definition, 2, work=work)
    states = [trial.state for trial in drive(definition, 3, work=work).trials()]
    assert states == ["COMPLETE", "FAIL", "COMPLETE", "COMPLETE"]


def test_setting_a_searched_key_pins_it_and_deactivates_its_dependants():
    definition = define(params=FINITE, overrides={"knobs.kind": "plain"})
    assert distinct(drive(definition, 20).trials()) == {("0.1",), ("0.3",), ("0.5",)}


def test_a_space_whose_only_continuous_range_is_inactive_is_fully_covered():
    params = {
        "knobs.depth": {"low": 1, "high": 30},
        "knobs.a": UNIT_RANGE | {"when": {"knobs.kind": "deep"}},
    }
    trials = drive(define(params=params, sampler="random"), 100).trials()
    assert sorted(trial.params["knobs.depth"] for trial in trials) == list(range(1, 31))


def test_extreme_configurations_meet_a_chain_of_conditions():
    params = FINITE | {"knobs.a": UNIT_RANGE | {"when": {"knobs.depth": [2, 3]}}}
    conditions = {"knobs.kind": "deep", "knobs.depth": 2}
    assert extreme_configurations("knobs.a", define(params=params).space.params) == [
        conditions | {"knobs.a": 0},
        conditions | {"knobs.a": 1},
    ]


@pytest.mark.parametrize(
    "options, is_light",
    [
        # No trial can change the depth.
        ({"params": FINITE, "overrides": {"knobs.kind": "plain"}}, True),
        # Only the baseline has this depth, so the other trials need a training of their own.
        ({"params": {"knobs.b": UNIT_RANGE}, "baseline": {"knobs.depth": 2}}, False),
        ({"configurations": [{"knobs.b": 0}], "baseline": {"knobs.depth": 2}}, False),
    ],
)
def test_workers_are_sized_for_the_trials_that_can_really_run(options, is_light):
    request = prepare_resource_request(define(**options), gpu_share=None, concurrency=None)
    assert request.light is is_light


def test_widening_continues_a_sweep_and_other_changes_are_refused():
    def depths(**range_):
        return define(params={"knobs.depth": range_})

    drive(depths(low=1, high=4, step=2), 10)
    record = drive(depths(low=1, high=6, step=2), 10)
    assert sorted(t.params["knobs.depth"] for t in record.trials()) == [1, 3, 5]
    assert len(record.history) == 2
    with pytest.raises(UserError, match=r"knobs\.depth: was .*6.*, now .*3"):
        drive(depths(low=1, high=3, step=2), 10)
    with pytest.raises(UserError, match="objective: was maximize val/miou, now"):
        drive(define(params={"knobs.depth": {"low": 1, "high": 6, "step": 2}}, against="val/old"))


@pytest.mark.parametrize(
    "space, message",
    [
        ({"params": {}}, "has nothing to search"),
        ({"params": {"knobs.dept": UNIT_RANGE}}, "Did you mean 'knobs.depth'"),
        ({"params": {"knobs.a": {"low": 2, "high": 1}}}, "must be below high"),
        ({"params": {"knobs.a": UNIT_RANGE | {"log": True}}}, "needs low above 0"),
        ({"params": {"knobs.a": UNIT_RANGE | {"choices": [1]}}}, "either choices or a range"),
        ({"params": {"knobs.depth": {"low": 1, "high": 3, "step": 0.5}}}, "whole numbers"),
        ({"params": dict(reversed(FINITE.items()))}, "list that one before it"),
        (
            {"params": FINITE | {"knobs.a": UNIT_RANGE | {"when": {"knobs.kind": "dep"}}}},
            "never holds",
        ),
        ({"params": {"knobs.a": UNIT_RANGE | {"when": {"knobs.kind": []}}}}, "never holds"),
        (
            {"params": {"knobs.b": UNIT_RANGE, "knobs.a": UNIT_RANGE | {"when": {"knobs.b": 0.5}}}},
            "choices or a step",
        ),
        ({"params": {"knobs": {"choices": [{"a": 1}]}}}, "a choice is one key's value"),
        (
            {"params": {"knobs": {"a": UNIT_RANGE}, "knobs.a": UNIT_RANGE}},
            "knobs.a is listed twice",
        ),
        ({"sampler": "grid"}, "A grid needs choices"),
        ({"sampler": "tpee"}, "'tpe', 'gp', 'random' or 'grid'"),
        ({"objective": "test/miou"}, "Optimise val/miou instead"),
        ({"against": "cross/test/miou"}, "never sees the test split"),
        ({"against": ["val/olld"]}, "against: there is no 'val/olld'. Did you mean 'val/old'"),
        ({"against": "val/miou"}, "is listed twice"),
        ({"objective": "latency_ms"}, "under 'against'"),
        ({"against": "val/old", "cost_aware": True}, "cost_aware needs a single objective"),
        ({"against": "val/old", "pruning": True}, "pruning needs a single objective"),
        ({"pruning": {"checks": [1.5]}}, "pruning.checks.0"),
    ],
)
def test_a_mistake_names_its_key(space, message):
    with pytest.raises(UserError, match=re.escape(message)):
        define(**{"params": {"knobs.a": UNIT_RANGE}} | space)


@pytest.mark.parametrize("name", sorted(path.stem for path in BUILT_IN_SPACES.glob("*.yaml")))
def test_every_key_of_a_built_in_space_affects_the_evaluation(name):
    definition = define_sweep(read_space(space_file(name)), "tiny", "demo", {})
    assert all("evaluate" in definition.reach[key] for key in definition.space.params)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(-50, 50), st.integers(1, 60), st.integers(1, 30), st.sampled_from([1, 10, 100]))
def test_samples_of_a_stepped_range_are_exactly_values_of_its_grid(low, span, step, unit):
    parameter = Parameter(low=low / unit, high=(low + span) / unit, step=step / unit)
    grid = [each["x"] for each in combinations({"x": parameter}, {})]
    assert grid == [value / unit for value in range(low, low + span + 1, step)]
    with warnings.catch_warnings(action="error"):
        sampler = SpaceSampler("random", {"x": parameter}, seed=0)
        draws = (sampler.ask({}, lambda _: True)["x"] for _ in itertools.count())
        assert set(itertools.islice(draws, 10)) <= set(grid)
    assert all(map(parameter.contains, grid))


@pytest.mark.parametrize(
    ("parameter", "remaining"),
    [({"choices": [0.1, 0.2, 0.3]}, [3, 2, 1]), ({"low": 0, "high": 1}, [5, 4, 3])],
)
def test_the_remaining_trials_are_no_more_than_the_space_has(parameter, remaining):
    """A sweep asks an autoscaler for no more workers than this."""
    definition = define(params={"knobs.a": parameter}, baseline={"knobs.a": 0.1})
    counts = []
    with open_as_driver("s", definition) as record:
        no_mlflow = SimpleNamespace(queue_trial=lambda trial: None)
        driver = Driver(record, Budget(trials=5), no_mlflow, ignore_progress)
        for _ in remaining:
            task = driver.next_task()
            counts.append(driver.remaining_trials())
            driver.finish(task.number, fake_outcome(task))
    assert counts == remaining


def test_a_space_without_params_runs_only_its_listed_trials():
    definition = define(baseline={"knobs.a": 0.1}, configurations=[{"knobs.a": 0.2}])
    assert [trial.params["knobs.a"] for trial in drive(definition, 20).trials()] == [0.1, 0.2]


def test_a_sweep_without_a_trial_limit_stops_once_most_trials_fail():
    def work(task):
        return Outcome(error="planted") if task.number else fake_outcome(task)

    definition = define(params={"knobs.a": {"low": 0, "high": 1}})
    assert len(drive(definition, work=work, crash_after=50).trials()) == 11
