"""Writes a sweep's report to a file, and logs the HTML page to MLflow."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surg.errors import UserError
from surg.progress import console
from surg.redact import cause_of
from surg.report.exports import as_csv, as_latex, as_parquet, write_file
from surg.report.gather import gather_contents, gather_trials
from surg.search.mlflow_experiment import SWEEP_RUN_NOTE
from surg.search.mlflow_sync import sync_to_mlflow
from surg.search.record import Record, open_sweep
from surg.tracking.permissions import explain_refusals
from surg.tracking.store import connect

EXPORTERS = {".csv": as_csv, ".parquet": as_parquet, ".tex": as_latex}
PAGE_SUFFIXES = (".html", ".htm")
ARTIFACT_NAME = "report.html"


@dataclass(frozen=True)
class WrittenReport:
    """What `write_report` returns."""

    path: str
    verdict: dict[str, Any]
    mlflow_run_id: str | None  # of the sweep's run, if the page was logged to it


def write_report(
    sweep: str, out: str | os.PathLike[str] | None = None, *, frames: bool = True
) -> WrittenReport:
    """Write the sweep's report to `out`, by default `SWEEP.html`.

    The file's suffix chooses its format: `.html`, `.csv`, `.parquet` or `.tex`.
    """
    path = Path(f"{sweep}.html" if out is None else out).expanduser()
    suffix = path.suffix.lower()
    if suffix not in (*PAGE_SUFFIXES, *EXPORTERS):
        raise UserError(f"--out {path}: the name must end in .html, .csv, .parquet or .tex.")
    record = open_sweep(sweep)
    run_id = None
    if suffix in EXPORTERS:
        trials = gather_trials(record, record.trials())
        write_file(path, EXPORTERS[suffix](trials))
    else:
        from surg.report.page import as_html

        contents = gather_contents(record, frames=frames)
        trials = contents.trials
        page = as_html(contents)
        write_file(path, page)
        run_id = _log_to_mlflow(record, page)
    return WrittenReport(str(path), trials.comparisons[0].as_json(), run_id)


def _log_to_mlflow(record: Record, page: bytes) -> str | None:
    """Log the page to the sweep's run. Return the run's id, or None if MLflow cannot be used."""
    try:
        from surg.tracking.experiments import experiment_id_of_run

        with explain_refusals(
            f"add it to the sweep '{record.name}'",
            "Ask the sweep's owner to run this command, or for EDIT permission on its experiment.",
        ):
            client = connect()
            if experiment_id_of_run(client, record.note(SWEEP_RUN_NOTE)) is None:
                sync_to_mlflow(record)  # MLflow was down during the sweep, or this is another store
            run_id = str(record.note(SWEEP_RUN_NOTE))
            client.log_text(run_id, page.decode("utf-8"), ARTIFACT_NAME)
    except UserError as error:
        console.print(f"The report is not in MLflow. {error}")
        return None
    except Exception as error:  # the file is written, whatever is wrong with MLflow
        cause = cause_of(error)
        console.print(f"The report is not in MLflow ({cause}). Run this again once it answers.")
        return None
    return run_id
