"""`surg report`: writes a sweep's results to a file."""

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
    from surg import api

    written = api.write_report(sweep, out, frames=frames)
    if as_json:
        print_json(asdict(written))
        return
    print(written.verdict["text"])
    logged = ", and logged it to MLflow" if written.mlflow_run_id else ""
    print(f"Wrote {written.path}{logged}.")
