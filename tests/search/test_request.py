"""Tests of the options of `surg sweep` and `surg.sweep`, without Ray."""

import re
import time

import pytest
import yaml

import surg
from surg.cli.summaries import print_next_steps
from surg.errors import UserError
from surg.search import cost_estimate
from surg.search.param_syntax import parse_parameters
from surg.search.record import open_as_driver
from surg.search.request import request_sweep
from surg.search.space import Parameter
from tests.search.toy import STAGE_SECONDS, drive

OPTIONS = ("trials", "param", "folds", "timeout", "gpu_share", "concurrency", "confirm", "repeats")
SPACE = {"recipe": "toy", "params": {"knobs.a": {"low": 0, "high": 1}}}


def request(source=SPACE, values=None, **options):
    defaults = dict.fromkeys(OPTIONS) | {"confirm_on": "seeds"}
    return request_sweep(
        source, "tiny", None, "demo", values or {}, time.monotonic(), **defaults | options
    )


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("1e-3:0.1:log", {"low": 0.001, "high": 0.1, "log": True}),
        ("1:10", {"low": 1, "high": 10}),  # YAML would read this as 70
        (" -1 : 1 : .5", {"low": -1, "high": 1, "step": 0.5}),
        ("dice, focal", {"choices": ["dice", "focal"]}),
        ("1e-3,null,true,5-1", {"choices": [0.001, None, True, "5-1"]}),
        ("[32,64],[64,128]", {"choices": [[32, 64], [64, 128]]}),
        ("dice,losses.py:Focal", {"choices": ["dice", "losses.py:Focal"]}),
        ("'a,b',c", {"choices": ["a,b", "c"]}),
        (range(3), {"choices": [0, 1, 2]}),
        ({"low": 1, "high": 2}, {"low": 1, "high": 2}),
    ],
)
def test_the_forms_of_a_parameter(written, expected):
    assert parse_parameters({"a": {"b": written}}, "--param") == {"a.b": Parameter(**expected)}


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("knobs.a", "--param takes KEY=VALUES"),
        ("knobs.a=", "is not a list of values"),
        ("knobs.a=1,,2", "is not a list of values"),
        ("knobs.a=0.1:", "is not a range"),
        ("knobs.a=0,1:0,5", "is not a range"),
        ("knobs.a=0.1:0.5:linear", "is not a range"),
        ("knobs.a=0:inf", "is not a range"),
        ("knobs.a=0.5:0.1", "--param knobs.a: low (0.5) must be below high"),
        ("knobs.a=0:1:log", "needs low above 0"),
        ("knobs.a=low,high", "should be a valid number"),
        ("knobs.dept=1,2", "Did you mean 'knobs.depth'"),
        ("knobs.b=1,2", "knobs.b is given by both --param and --set"),
        ("knobs.gate=1,2", "--param knobs.gate is given twice"),
    ],
)
def test_a_wrong_param_is_explained(cli, assignment, message):
    options = ["--data", "tiny", "--set", "knobs.b=1", "--param", "knobs.gate=0,1", "--dry-run"]
    assert message in cli("sweep", "toy", *options, "--param", assignment, status=2).err


def test_a_recipe_is_swept_without_a_space_file(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("pipeline: toy\nknobs: {b: 0.7}")
    name, definition, _ = request(str(path), param={"knobs.depth": "1:3"})
    best = drive(definition).best()
    assert (name, best.params, best.value) == ("mine-tiny", {"knobs.depth": 3}, 89)
    with pytest.raises(UserError, match="'toy' is a recipe, not a space"):
        request("toy")


def test_param_adds_keys_and_replaces_them_with_their_conditions(tmp_path):
    path = tmp_path / "space.yaml"
    params = {"knobs.gated": {"low": 0, "high": 1, "when": {"knobs.gate": 1}}}
    path.write_text(yaml.safe_dump({"recipe": "toy", "params": params}))
    _, definition, _ = request(str(path), param={"knobs.gated": [2, 3], "knobs.gate": "0,1"})
    tried = [tuple(trial.params.values()) for trial in drive(definition).trials()]
    assert sorted(tried) == [(0,), (1, 2), (1, 3)]


def test_a_dict_is_a_space():
    estimate = surg.sweep(SPACE, data="tiny", trials=3, dry_run=True)
    assert (estimate["name"], estimate["trials"]) == ("toy-tiny", 3)
    with pytest.raises(UserError, match=r"space: 'parms.*Did you mean"):
        surg.sweep({"parms": {}})
    with pytest.raises(UserError, match="nothing to search"):
        surg.sweep({"recipe": "toy"})


def test_folds_are_set_or_turned_off():
    folds = [request(SPACE | {"folds": 3}, folds=given)[1].space.folds for given in (None, 2, 0)]
    assert folds == [3, 2, None]
    with pytest.raises(UserError, match="needs at least 2"):
        request(folds=1)


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({}, 20),
        ({"timeout": 60}, None),
        ({"timeout": 60, "trials": 5}, 5),
        ({"timeout": 60, "confirm": 2}, 20),
    ],
)
def test_a_timeout_lifts_the_default_trial_limit(options, limit):
    assert request(**options)[2].trials == limit


def test_a_dry_run_estimates_how_many_trials_fit_in_the_timeout(cli, monkeypatch):
    def measure(estimator, plan):
        for stage, seconds in STAGE_SECONDS.items():
            estimator.costs[stage] = cost_estimate.StageCost(seconds, 1, "estimate")

    monkeypatch.setattr(cost_estimate.CostEstimator, "measure", measure)

    def dry_run(param, timeout):
        options = ["--data", "tiny", "--param", param, "--timeout", timeout, "--dry-run"]
        return cli("sweep", "toy", *options).out

    # The first trial takes 600.1 seconds, and each later one 100.1.
    assert "about 4 trials" in dry_run("knobs.a=0:1", 1000)
    assert "about 1000 trials" in dry_run("knobs.a=0:1", 100_650)
    assert re.search(r"About 10 min.*\n.*next trial alone", dry_run("knobs.a=0:1", 60))
    assert "would run 3 trials." in dry_run("knobs.depth=1:3", 1000)


def test_a_sweep_with_no_complete_trial_does_not_suggest_promoting(capsys):
    name, definition, _ = request()
    with open_as_driver(name, definition):
        print_next_steps(surg.status(name))
    assert "promote" not in capsys.readouterr().out
    drive(definition, 1, name=name)
    print_next_steps(surg.status(name))
    assert "surg promote toy-tiny" in capsys.readouterr().out
