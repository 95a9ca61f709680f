#!/usr/bin/env python
"""Checks a cluster in about a minute: `ray job submit -- cluster/smoke.py`."""

from typing import Annotated

import typer

from surg.cli.doctor import print_results_and_exit
from surg.cli.output import JsonOption, run_with_error_handling


def smoke(
    workers: Annotated[
        int | None,
        typer.Option(min=1, help="Ranks of the all-reduce. Default: enough to fill every node."),
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=1, metavar="SECONDS", help="How long to wait for the workers.")
    ] = 120,
    as_json: JsonOption = False,
) -> None:
    """Check CUDA, NCCL, storage, the study database and MLflow, and say how to fix each."""
    from surg.execution.cluster import connected

    with connected():
        # This imports Ray, which must first see the variables that `connected` sets.
        from surg.doctor.smoke import check_cluster

        results = check_cluster(workers, timeout)
    print_results_and_exit(results, as_json)


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(smoke)
    run_with_error_handling(app)
