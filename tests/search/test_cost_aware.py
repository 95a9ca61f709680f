from statistics import median

import pytest

from surg.execution.task import Outcome
from surg.search.space import Parameter
from surg.search.space_loading import define_sweep, read_space, space_file
from surg.search.strategy.cost_aware import group_into_levels
from surg.search.strategy.sampling import MAX_STUDY_SIZE, Observation, SpaceSampler
from tests.search.toy import STAGE_SECONDS, define, distinct, drive, fake_outcome, scores

UNIT_RANGE = {"low": 0, "high": 1}
PARAMS = {"knobs.b": UNIT_RANGE, "knobs.a": UNIT_RANGE}


def test_levels_come_from_the_plans_whatever_the_names_and_order():
    params = PARAMS | {"knobs.gate": {"choices": [0, 1]}, "knobs.gated": UNIT_RANGE}
    definition = define(params=params | {"data.fold": {"choices": [None, 1]}})
    assert definition.reach["knobs.a"] == ["evaluate", "slow"]
    cheap = ["knobs.b", "knobs.gate", "knobs.gated"]
    assert group_into_levels(definition) == [["data.fold"], ["knobs.a"], cheap]


def test_a_key_comes_no_later_than_the_keys_that_it_activates():
    gate = {"knobs.gate": {"choices": [0, 1]}}
    definition = define(params=gate | {"knobs.a": UNIT_RANGE | {"when": {"knobs.gate": 1}}})
    assert group_into_levels(definition) == [["knobs.gate", "knobs.a"]]


def test_the_joint_space_has_a_level_for_each_stage_and_shares_the_base():
    definition = define_sweep(read_space(space_file("joint")), "tiny", "demo", {})
    sections = [{key.split(".")[0] for key in level} for level in group_into_levels(definition)]
    assert sections == [{"incremental"}, {"blend"}, {"rebalance"}, {"fuse"}]
    assert not any("base" in stages for stages in definition.reach.values())


def test_the_number_of_prefixes_follows_their_measured_cost():
    def count_prefixes(seconds):
        def work(task):
            return Outcome(
                metrics=scores(task.values), stage_seconds=STAGE_SECONDS | {"slow": seconds}
            )

        definition = define(params=PARAMS, cost_aware=True)
        record = drive(definition, 40, work=work, name=str(seconds), seconds=1e9)
        return len(distinct(record.trials(), "knobs.a"))

    assert count_prefixes(1e6) == 2 < count_prefixes(10) < count_prefixes(0.01)


def test_trials_go_to_the_level_that_improves_the_score():
    def count_prefixes(name, slope):
        def work(task):
            score = 50 - slope * abs(task.values["knobs.a"] - 0.3) - abs(task.values["knobs.b"])
            return Outcome(metrics={"val/miou": score}, stage_seconds={"slow": 1, "evaluate": 1})

        record = drive(define(params=PARAMS, cost_aware=True), 40, work=work, name=name)
        return len(distinct(record.trials(), "knobs.a"))

    assert count_prefixes("flat", 0) < count_prefixes("steep", 40)


def test_the_cost_aware_search_beats_plain_tpe_at_equal_compute():
    def best_within(seconds, seed, cost_aware, trials):
        definition = define(params=PARAMS, cost_aware=cost_aware, overrides={"seed": seed})

        def work(task):
            a, b = task.values["knobs.a"], task.values["knobs.b"]
            score = 90 - 5 * abs(a - 0.3) - 50 * abs(b - 0.7)
            return Outcome(metrics={"val/miou": score}, stage_seconds={"slow": 5, "evaluate": 0.1})

        done = drive(
            definition, trials, work=work, name=f"{seed}-{cost_aware}", seconds=1e9
        ).trials()
        spent = [5 * len(distinct(done[:n], "knobs.a")) + n / 10 for n in range(1, trials + 1)]
        assert spent[-1] > seconds
        return max(
            trial.value for trial, so_far in zip(done, spent, strict=True) if so_far <= seconds
        )

    ours = [best_within(20, seed, cost_aware=True, trials=60) for seed in range(3)]
    plain = [best_within(20, seed, cost_aware=False, trials=8) for seed in range(3)]
    assert median(ours) > median(plain) + 1


@pytest.mark.parametrize("workers", [1, 4])
def test_conditions_hold_across_levels_and_failed_prefixes_are_abandoned(workers):
    params = {
        "knobs.kind": {"choices": ["plain", "deep", "broken"]},
        "knobs.b": UNIT_RANGE | {"when": {"knobs.kind": ["deep", "broken"]}},
        "knobs.gate": UNIT_RANGE,
    }

    def work(task):
        if task.values["knobs.kind"] == "broken":
            return Outcome(error="injected")
        return fake_outcome(task).model_copy(update={"stage_seconds": {"slow": 0.1}})

    trials = drive(define(params=params, cost_aware=True), 30, work=work, workers=workers).trials()
    assert all(("knobs.b" in t.params) == (t.params["knobs.kind"] != "plain") for t in trials)
    assert len(distinct(trials)) == len(trials) == 31
    assert len(distinct(trials, "knobs.kind")) == 3


def test_more_workers_than_prefixes_wait_instead_of_ending_the_sweep():
    params = {"knobs.kind": {"choices": ["plain", "deep"]}, "knobs.b": UNIT_RANGE}
    assert len(drive(define(params=params, cost_aware=True), 12, workers=8).trials()) == 12


def test_a_resumed_search_continues_from_its_best_prefix():
    definition = define(params=PARAMS, cost_aware=True, baseline={"knobs.a": 0.123})
    best = drive(definition, 3, seconds=1e9).best()
    resumed = drive(definition, 6, seconds=1e9).trials()[3:]
    assert distinct(resumed, "knobs.a") == distinct([best], "knobs.a")


def test_a_samplers_study_is_bounded_and_keeps_the_best_trial():
    sampler = SpaceSampler("tpe", {"x": Parameter(**UNIT_RANGE)}, seed=0)
    sampler.tell(Observation({"x": 0.5}, [100.0]))
    for number in range(3 * MAX_STUDY_SIZE):
        sampler.tell(Observation({"x": number / 1000}, [number % 7] if number % 5 else None))
    assert len(sampler._study.trials) <= MAX_STUDY_SIZE
    assert sampler._study.best_params == {"x": 0.5}


@pytest.mark.parametrize("trials", [6, 20])
def test_every_key_of_the_joint_space_is_tried_however_costly(trials):
    definition = define_sweep(read_space(space_file("joint")), "tiny", "demo", {})

    def work(task):
        seconds = {"incremental-1": 1e4, "rebalance": 100, "fuse": 0.01}
        return Outcome(metrics={"val/miou": 50 + task.values["fuse.top_k"]}, stage_seconds=seconds)

    done = drive(definition, trials, work=work).trials()
    for key, parameter in definition.space.params.items():
        tried = distinct([trial for trial in done if key in trial.params], key)
        assert len(tried) >= len(parameter.choices or "ab"), key


def test_only_trials_that_fit_in_the_time_left_are_proposed():
    definition = define(params=PARAMS, cost_aware=True)
    assert distinct(drive(definition, 10, seconds=60).trials(), "knobs.a") == {("0.5",)}

    def work(task):
        return Outcome(metrics=scores(task.values), stage_seconds={"evaluate": 100})

    assert len(drive(definition, work=work, name="none-fits", seconds=60).trials()) == 1


def test_a_trial_that_was_too_slow_runs_again_with_more_time():
    definition = define(params=PARAMS, cost_aware=True, configurations=[{"knobs.a": 0.3}])

    def work(task):
        is_too_slow = task.time_limit and task.time_limit.seconds < 1000
        return Outcome(pruned=True, too_slow=True) if is_too_slow else fake_outcome(task)

    drive(definition, 2, work=work, seconds=900)
    trials = drive(definition, 3, work=work, seconds=3600).trials()
    assert [trial.state for trial in trials] == ["COMPLETE", "PRUNED", "COMPLETE"]
    assert trials[1].params == trials[2].params
