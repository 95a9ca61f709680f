from types import SimpleNamespace

from torch import nn

from surg.cli.summaries import print_sweep
from surg.execution.task import Outcome
from surg.inference import latency
from surg.search.summary import summarise
from tests.search.toy import define, drive, fake_outcome, real_worker
from tests.support import TINY

UNIT_RANGE = {"low": 0, "high": 1}


def test_the_pareto_front_is_exactly_the_trials_that_no_other_dominates(capsys):
    against = {"metric": "val/new", "direction": "minimize"}
    for name, second, sign in (("up", "val/new", 1), ("down", against, -1)):
        definition = define(
            params={"knobs.a": UNIT_RANGE, "knobs.b": UNIT_RANGE},
            objective="val/old",
            against=second,
        )
        drive(definition, 30, name=name, crash_after=15)
        record = drive(definition, 30, name=name)
        points = {t.number: (t.values[0], sign * t.values[1]) for t in record.trials()}
        undominated = [
            number
            for number, (x, y) in points.items()
            if not any(u >= x and v >= y and (u, v) != (x, y) for u, v in points.values())
        ]
        assert 1 < len(undominated) < 30
        summary = summarise(record)
        assert summary["front"] == sorted(undominated, key=lambda number: -points[number][0])
    print_sweep(summary)
    assert f"The Pareto front has {len(undominated)}" in capsys.readouterr().out


def test_a_trial_that_lacks_a_second_objective_fails():
    def work(task):
        return Outcome(metrics={"val/miou": 1.0}) if task.number == 1 else fake_outcome(task)

    trials = drive(define(params={"knobs.a": UNIT_RANGE}, against="val/new"), 2, work=work).trials()
    assert [trial.state for trial in trials] == ["COMPLETE", "FAIL", "COMPLETE"]
    assert trials[1].outcome.error == "The objective val/new is not a number."


def test_latency_is_measured_on_the_trials_own_model_and_minimised(monkeypatch):
    computed = [0]  # a clock that counts a network's activations, since real time is noisy

    def count(module, inputs, output):
        computed[0] += output.numel() if isinstance(module, nn.Conv2d) else 0

    monkeypatch.setattr(latency, "time", SimpleNamespace(perf_counter=lambda: computed[0]))
    definition = define(
        recipe="surgcss",
        set=TINY
        | {"base.max_updates": 1, "incremental.max_updates": 1, "rebalance.enabled": False},
        params={"model.channels": {"choices": [8, 256]}},
        against="latency_ms",
    )
    with nn.modules.module.register_module_forward_hook(count):
        record = drive(definition, work=real_worker())
    narrow, wide = (trial.values[1] for trial in record.trials())
    assert 0 < narrow < wide
    assert 0 in [trial.number for trial in record.pareto_front()]
