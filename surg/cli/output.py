"""What every command's output shares: `--json` on standard output, tables for people."""

import atexit
import gc
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated

import typer

from surg.errors import FULL_DISK, StoppedError, UserError, is_disk_full

JsonOption = Annotated[
    bool, typer.Option("--json", help="Print one JSON object on standard output.")
]


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(name, overflow="fold") for name in header]
    table = Table(*columns, title=title or None, box=box.SIMPLE_HEAD, title_justify="left")
    for row in rows:
        table.add_row(*(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row))
    # Without markup, users' names stay text. A log has no width to fit.
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)


def run_reporting_mistakes(command: Callable[[], object]) -> None:
    """A user's mistake ends with status 2, and work that could not go on with status 1."""
    # The libraries are a million long-lived objects; visiting them costs seconds at start and exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        command()
    except (UserError, StoppedError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except Exception as error:
        if not (is_disk_full(error) or isinstance(error, FloatingPointError)):
            raise
        sys.exit(f"Error: {FULL_DISK if is_disk_full(error) else error}")
