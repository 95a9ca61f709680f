"""`surg doctor`, and the output that it shares with the smoke job."""

from typing import TYPE_CHECKING

import typer

from surg.cli.output import JsonOption, print_json

if TYPE_CHECKING:
    from surg.doctor.checks import CheckResult


def doctor(as_json: JsonOption = False) -> None:
    """Check versions, devices, storage, tracking and the cluster, and say how to fix each."""
    from surg.doctor.installation import check_installation

    print_results_and_exit(check_installation(), as_json)


def print_results_and_exit(results: "dict[str, CheckResult]", as_json: bool) -> None:
    """Print the checks' results, and exit with status 1 if one of them is a problem."""
    from surg.doctor.checks import has_problem, results_as_json

    if as_json:
        print_json(results_as_json(results))
    else:
        for topic, result in results.items():
            print(f"{result.state:<8} {topic}: {result.found}")
            if result.fix:
                print(f"{'':<8} Fix: {result.fix}")
    raise typer.Exit(1 if has_problem(results) else 0)
