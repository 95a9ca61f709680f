"""The `surg` command. Commands import what they need when they run, so that help is instant."""

import sys
from collections.abc import Callable

import typer

from surg.cli import data
from surg.errors import UserError

app = typer.Typer(
    help="Hyperparameter sweeps for surgical-instrument segmentation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(data.app, name="data")


def run_reporting_mistakes(command: Callable[[], object]) -> None:
    try:
        command()
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


def main() -> None:
    run_reporting_mistakes(app)
