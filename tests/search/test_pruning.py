import numpy as np
import pytest

from surg.engine.pruner import PrunedError, Pruner
from surg.execution.task import Outcome
from surg.search.strategy.confirm import request_confirmation
from tests.search.toy import STAGE_SECONDS, define, drive, fake_outcome

PARAMS = {"knobs.a": {"low": 0, "high": 1}}


def pruning_worker(tasks):
    """Return a worker whose slow stage always scores `knobs.a`. It adds each task to `tasks`."""

    def work(task):
        tasks.append(task)
        pruner = Pruner(task.thresholds.get("slow", []))
        try:
            for update in range(1, 101):
                pruner.check(update, 100, task.values["knobs.a"])
            outcome = fake_outcome(task)
        except PrunedError:
            outcome = Outcome(pruned=True)
        return outcome.model_copy(update={"checks": {"slow": pruner.checks}})

    return work


def test_thresholds_are_percentiles_of_earlier_trainings_even_after_a_restart():
    definition = define(params=PARAMS, sampler="random", pruning={"percentile": 40})
    tasks = []
    drive(definition, 12, work=pruning_worker(tasks))
    trials = drive(definition, 30, work=pruning_worker(tasks)).trials()
    scores = [trial.params["knobs.a"] for trial in trials]
    assert all(threshold is None for task in tasks[:5] for _, threshold in task.thresholds["slow"])
    for task, trial in zip(tasks[5:], trials[5:], strict=True):
        threshold = np.percentile(scores[: trial.number], 40)
        assert task.thresholds["slow"][0] == (0.25, pytest.approx(threshold))
        assert trial.state == "PRUNED" or scores[trial.number] >= threshold
    pruned = [trial for trial in trials if trial.state == "PRUNED"]
    assert len(trials) == 30 and 5 < len(pruned) < 25
    assert all(trial.value is None for trial in pruned)


def test_shared_and_short_stages_are_not_checked():
    tasks = []
    drive(define(params=PARAMS, pruning=True), 3, work=pruning_worker(tasks))
    assert STAGE_SECONDS["evaluate"] < 10 < STAGE_SECONDS["slow"] < STAGE_SECONDS["shared"]
    assert [sorted(task.thresholds) for task in tasks] == [["evaluate", "slow"], ["slow"], ["slow"]]


def test_nothing_is_checked_unless_asked_for():
    tasks = []
    drive(define(params=PARAMS), 8, work=pruning_worker(tasks))
    assert not any(task.thresholds for task in tasks)


def test_listed_configurations_and_reruns_are_never_pruned():
    listed = [{"knobs.a": a} for a in (0.9, 0.8, 0.0)]
    definition = define(params=PARAMS, configurations=listed, pruning={"after_trials": 1})
    record = drive(
        definition, 4, work=pruning_worker([]), confirm=request_confirmation(definition, 4)
    )
    assert {trial.state for trial in [*record.trials(), *record.reruns()]} == {"COMPLETE"}
