"""Writing a sweep's report to a file, and its page to MLflow too."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surg.errors import UserError
from surg.progress import console
from surg.redact import cause_of
from surg.report.exports import as_csv, as_latex, as_parquet
from surg.report.gather import gather_contents, gather_trials
from surg.search.mlflow_sync import sync_to_mlflow
from surg.search.record import Record, open_sweep
from surg.tracking.store import connect

EXPORTS = {".csv": as_csv, ".parquet": as_parquet, ".tex": as_latex}
PAGE_SUFFIXES = (".html", ".htm")
ARTIFACT = "report.html"


@dataclass(frozen=True)
class Written:
    path: str
    verdict: dict[str, Any]
    mlflow_run_id: str | None  # of the sweep's run, if the page was logged to it


def write_report(
    sweep: str, out: str | os.PathLike[str] | None = None, *, frames: bool = True
) -> Written:
    """The file's ending chooses its format: `.html`, `.csv`, `.parquet` or `.tex`."""
    path = Path(f"{sweep}.html" if out is None else out).expanduser()
    if (suffix := path.suffix.lower()) not in (*PAGE_SUFFIXES, *EXPORTS):
        raise UserError(f"--out {path}: the name must end in .html, .csv, .parquet or .tex.")
    record, run_id = open_sweep(sweep), None
    if suffix in EXPORTS:
        trials = gather_trials(record, record.trials())
        _write(path, EXPORTS[suffix](trials))
    else:
        from surg.report.page import as_html

        contents = gather_contents(record, frames=frames)
        _write(path, page := as_html(contents))
        trials, run_id = contents.trials, _log(record, page)
    return Written(str(path), trials.judgements[0].as_json(), run_id)


def _write(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error


def _log(record: Record, page: bytes) -> str | None:
    try:
        from mlflow.exceptions import MlflowException

        client = connect()
        try:
            client.get_run(record.note("mlflow/sweep") or "0")
        except MlflowException:  # MLflow was down during the sweep, or this is another store
            sync_to_mlflow(record)
        run_id = str(record.note("mlflow/sweep"))
        client.log_text(run_id, page.decode("utf-8"), ARTIFACT)
    except Exception as error:  # the file is written, whatever is wrong with MLflow
        cause = cause_of(error)
        console.print(f"The report is not in MLflow ({cause}). Run this again once it answers.")
        return None
    return run_id
