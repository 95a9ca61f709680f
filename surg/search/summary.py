"""A sweep as plain data, for `--json` and for tables."""

from typing import Any

from surg.search.record import Record, Trial


def summarise(record: Record) -> dict[str, Any]:
    trials, notes, definition = record.trials(), record.notes(), record.definition

    def describe(trial: Trial) -> dict[str, Any]:
        return {
            "number": trial.number,
            "state": trial.state,
            "params": trial.params,
            "value": trial.value,
            "seconds": trial.outcome.seconds,
            "computed": trial.outcome.computed,
            "metrics": trial.outcome.metrics,
            "error": trial.outcome.error,
            "traceback": trial.outcome.traceback,
            "mlflow_run_id": notes.get(f"mlflow/{trial.number}"),
        }

    best = record.best(trials)
    return {
        "name": record.name,
        "data": definition.dataset_name,
        "objective": definition.space.objective.model_dump(),
        "precision": notes.get("precision"),
        "running": record.is_live(),
        "mlflow_run_id": notes.get("mlflow/sweep"),
        "best": describe(best) if best else None,
        "trials": [describe(trial) for trial in trials],
    }
