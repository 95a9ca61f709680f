"""Summarises a sweep as plain data, for `--json` and for printed tables."""

from typing import Any

from surg.redact import redacted
from surg.search.record import Record
from surg.search.trial import ConfirmedTrial, Trial
from surg.search.verdicts.on_validation import compare_on_validation, stored_test_comparisons


def summarise(record: Record) -> dict[str, Any]:
    """Return what `surg status SWEEP --json` prints."""
    trials = record.trials()
    notes = record.notes()
    definition = record.definition

    def describe_trial(trial: Trial) -> dict[str, Any]:
        return {
            "number": trial.number,
            "state": trial.state,
            "params": redacted(trial.params),
            "value": trial.value,
            "values": trial.values and list(trial.values),
            "seconds": trial.outcome.seconds,
            "computed": trial.outcome.computed,
            "metrics": trial.outcome.metrics,
            "only_background": trial.outcome.only_background,
            "error": trial.outcome.error,
            "traceback": trial.outcome.traceback,
            "mlflow_run_id": notes.get(f"mlflow/{trial.label}"),
        }

    def describe_confirmed(confirmed: ConfirmedTrial) -> dict[str, Any]:
        return {
            "number": confirmed.trial.number,
            "mean": confirmed.mean,
            "scores": confirmed.scores,
            "reseeded": confirmed.reseeded,
            "reruns": [rerun and describe_trial(rerun) for rerun in confirmed.reruns],
        }

    winner = record.winner(trials)
    front = None
    if definition.space.against:
        front = [trial.number for trial in record.pareto_front(trials)]
    confirmation = None
    if stored := record.confirmation():
        ranking = [describe_confirmed(each) for each in record.confirmation_ranking(trials)]
        confirmation = {"fresh": stored.fresh, "ranking": ranking}
    return {
        "name": record.name,
        "data": definition.dataset_name,
        "objective": definition.space.objective.model_dump(),
        "against": [objective.model_dump() for objective in definition.space.against],
        "precision": notes.get("precision"),
        "running": record.is_running(),
        "mlflow_run_id": notes.get("mlflow/sweep"),
        "best": describe_trial(winner) if winner else None,
        "verdict": compare_on_validation(record, trials).as_json(),
        "test_verdicts": [comparison.as_json() for comparison in stored_test_comparisons(record)],
        "front": front,
        "confirmation": confirmation,
        "trials": [describe_trial(trial) for trial in trials],
    }
