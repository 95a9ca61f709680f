"""Prints JSON, tables and errors, in the same way for every command."""

import atexit
import gc
import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Annotated

import typer

from surg.errors import FULL_DISK, StoppedError, UserError, is_disk_full

STDERR_DESCRIPTOR = 2

JsonOption = Annotated[
    bool, typer.Option("--json", help="Print one JSON object on standard output.")
]


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """Print a table, with floats rounded to two decimals, and None as a dash."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = [Column(name, overflow="fold") for name in header]
    table = Table(*columns, title=title or None, box=box.SIMPLE_HEAD, title_justify="left")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else _format_cell(cell) for cell in row))
    # Without markup, a name such as "[red]" is printed as it is.
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200  # a log file has no width to fit
    console.print(table)


def _format_cell(cell: object) -> str:
    if cell is None:
        return "-"
    return f"{cell:.2f}" if isinstance(cell, float) else str(cell)


def run_with_error_handling(command: Callable[[], object]) -> None:
    """Run a command, and print an expected error as one line instead of a traceback.

    The exit status is 2 for a user's mistake, and 1 for work that could not continue.
    """
    # The libraries create a million long-lived objects. Garbage collections that visit them would
    # cost seconds at the start and at the exit.
    gc.set_threshold(100_000)
    atexit.unregister(_skip_garbage_collection_at_exit)  # one process may run several commands
    atexit.register(_skip_garbage_collection_at_exit)
    try:
        command()
    except (UserError, StoppedError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except Exception as error:
        if is_disk_full(error):
            sys.exit(f"Error: {FULL_DISK}")
        if isinstance(error, FloatingPointError):  # a training diverged
            sys.exit(f"Error: {error}")
        raise


def _skip_garbage_collection_at_exit() -> None:
    """Freeze all objects, so that the interpreter's shutdown does not collect them.

    Extension modules that use nanobind, such as torch's Triton, would then print a long report of
    "leaks". So what C code writes to stderr from here on is discarded. Python's stderr still works.
    """
    gc.freeze()
    with suppress(OSError):  # stderr may be closed
        sys.stderr = os.fdopen(os.dup(STDERR_DESCRIPTOR), "w", buffering=1)
        os.dup2(os.open(os.devnull, os.O_WRONLY), STDERR_DESCRIPTOR)
