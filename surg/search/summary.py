"""A sweep as plain data, for `--json` and for tables."""

from typing import Any

from surg.redact import redacted
from surg.search.record import Record
from surg.search.trial import Standing, Trial
from surg.search.verdicts.on_validation import compare_on_validation, stored_test_comparison


def summarise(record: Record) -> dict[str, Any]:
    trials, notes, definition = record.trials(), record.notes(), record.definition

    def describe(trial: Trial) -> dict[str, Any]:
        return {
            "number": trial.number,
            "state": trial.state,
            "params": redacted(trial.params),
            "value": trial.value,
            "values": trial.values and list(trial.values),
            "seconds": trial.outcome.seconds,
            "computed": trial.outcome.computed,
            "metrics": trial.outcome.metrics,
            "error": trial.outcome.error,
            "traceback": trial.outcome.traceback,
            "mlflow_run_id": notes.get(f"mlflow/{trial.label}"),
        }

    def describe_standing(standing: Standing) -> dict[str, Any]:
        return {
            "number": standing.trial.number,
            "mean": standing.mean,
            "scores": standing.scores,
            "reseeded": standing.reseeded,
            "reruns": [rerun and describe(rerun) for rerun in standing.reruns],
        }

    best, confirmation = record.winner(trials), record.confirmation()
    return {
        "name": record.name,
        "data": definition.dataset_name,
        "objective": definition.space.objective.model_dump(),
        "against": [objective.model_dump() for objective in definition.space.against],
        "precision": notes.get("precision"),
        "running": record.is_live(),
        "mlflow_run_id": notes.get("mlflow/sweep"),
        "best": describe(best) if best else None,
        "verdict": compare_on_validation(record, trials).as_json(),
        "test_verdicts": [judgement.as_json() for judgement in stored_test_comparison(record)],
        "front": [t.number for t in record.pareto_front(trials)]
        if definition.space.against
        else None,
        "confirmation": confirmation
        and {
            "fresh": confirmation.fresh,
            "ranking": [
                describe_standing(standing) for standing in record.confirmation_ranking(trials)
            ],
        },
        "trials": [describe(trial) for trial in trials],
    }
