"""`surg report`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from surg.cli.output import JsonOption, print_json


def report(
    sweep: Annotated[str, Argument(help="The sweep's name.")],
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Ends in .html, .csv, .parquet or .tex. Default: SWEEP.html."),
    ] = None,
    frames: Annotated[
        bool, Option(help="Show the best and worst frames, which are patients' pixels.")
    ] = True,
    as_json: JsonOption = False,
) -> None:
    """Write a sweep's verdict and results as one HTML page, or its trials as a table."""
    from surg.report.write import write_report

    written = write_report(sweep, out, frames=frames)
    if as_json:
        print_json(asdict(written))
    else:
        print(written.verdict["text"])
        print(f"Wrote {written.path}{', and logged it to MLflow' * bool(written.mlflow_run_id)}.")
