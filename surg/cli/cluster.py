"""`surg cluster`: starts and stops a local Ray head for jobs."""

import sys
from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from surg.cli.output import JsonOption, print_json

if TYPE_CHECKING:
    from surg.execution.head import RayHead

app = typer.Typer(help="Start and stop a local Ray head for jobs.", no_args_is_help=True)


@app.command()
def up(as_json: JsonOption = False) -> None:
    """Start a Ray head on loopback, with token authentication."""
    from surg.execution.head import start_head

    _print_head(start_head(), as_json)


@app.command()
def status(as_json: JsonOption = False) -> None:
    """Say whether the head is running, and how to reach it."""
    from surg.execution.head import running_head

    _print_head(running_head(), as_json)


@app.command()
def down() -> None:
    """Stop the head that `up` started, and no other."""
    from surg.execution.head import stop_head

    print("The head is stopped." if stop_head() else "No head is running.")


def _print_head(head: "RayHead | None", as_json: bool) -> None:
    if as_json:
        print_json({"running": head is not None} | (asdict(head) if head else {}))
    elif head is None:
        print("No head is running. Start one with: surg cluster up")
    else:
        # Only the exports go to standard output, so that a shell can `eval` it.
        print(f"Ray is up. Jobs run in {head.folder}.", file=sys.stderr)
        print("Its token stays in ~/.ray/auth_token, where `ray` finds it.", file=sys.stderr)
        print("Before `ray job submit`, run:", file=sys.stderr, flush=True)
        print(head.shell_exports())
