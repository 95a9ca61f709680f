import numpy as np

from surg.engine.pruner import PrunedError
from surg.execution.task import Outcome
from surg.execution.worker import make_pruner
from surg.search.strategy.confirm import request_confirmation
from tests.search.toy import STAGE_SECONDS, define, drive, fake_outcome

PARAMS = {"knobs.a": {"low": 0, "high": 1}}


def pruning_worker(tasks):
    """Return a worker whose slow stage always scores `knobs.a`. It adds each task to `tasks`."""

    def work(task, should_stop=None):
        tasks.append(task)
        pruner = make_pruner("slow", task.validate_at.get("slow", []), should_stop)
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
    drive(definition, 12, work=pruning_worker([]))
    trials = drive(definition, 30, work=pruning_worker([])).trials()
    scores = [trial.params["knobs.a"] for trial in trials]
    assert all(trial.state == "COMPLETE" for trial in trials[:5])
    for trial in trials[5:]:
        is_behind = scores[trial.number] < np.percentile(scores[: trial.number], 40)
        checks = trial.outcome.checks["slow"]
        assert is_behind == (trial.state == "PRUNED" and len(checks) == 1)
    pruned = [trial for trial in trials if trial.state == "PRUNED"]
    assert len(trials) == 30 and 5 < len(pruned) < 25
    assert all(trial.value is None for trial in pruned)


def test_shared_and_short_stages_are_not_checked():
    tasks = []
    drive(define(params=PARAMS, pruning=True), 3, work=pruning_worker(tasks))
    assert STAGE_SECONDS["evaluate"] < 10 < STAGE_SECONDS["slow"] < STAGE_SECONDS["shared"]
    validated = [sorted(task.validate_at) for task in tasks]
    assert validated == [["evaluate", "slow"], ["slow"], ["slow"]]


def test_nothing_is_checked_unless_asked_for():
    tasks = []
    drive(define(params=PARAMS), 8, work=pruning_worker(tasks))
    assert not any(task.validate_at for task in tasks)


def test_listed_configurations_and_reruns_are_never_pruned():
    listed = [{"knobs.a": a} for a in (0.9, 0.8, 0.0)]
    definition = define(params=PARAMS, configurations=listed, pruning={"after_trials": 1})
    record = drive(
        definition, 4, work=pruning_worker([]), confirm=request_confirmation(definition, 4)
    )
    assert {trial.state for trial in [*record.trials(), *record.reruns()]} == {"COMPLETE"}
