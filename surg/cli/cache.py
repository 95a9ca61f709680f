"""`surg cache`: shows and frees the stage cache's disk space."""

from typing import Annotated

import typer
from typer import Option

from surg.cli.output import JsonOption, print_json, print_table

app = typer.Typer(help="Show and free the stage cache.", no_args_is_help=True)

SharedOption = Annotated[
    bool, Option("--shared", help="The cache in SURG_STORAGE, instead of this node's copy.")
]


@app.command()
def status(shared: SharedOption = False, as_json: JsonOption = False) -> None:
    """Show disk use by stage, and how much `prune` would free."""
    from rich.filesize import decimal

    from surg.search.cache_maintenance import cache_status

    usage = cache_status(shared=shared)
    if as_json:
        print_json(usage)
        return
    rows = [
        [stage, totals["entries"], decimal(totals["bytes"]), decimal(totals["needed_bytes"])]
        for stage, totals in usage["stages"].items()
    ]
    print_table(["stage", "entries", "size", "needed"], rows)
    print(f"{decimal(usage['bytes'])} in all; prune would free {decimal(usage['freeable_bytes'])}.")


@app.command()
def prune(
    shared: SharedOption = False,
    everything: Annotated[
        bool, Option("--all", help="Also remove the stages that stored results need.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Free all but the stages of baselines, winners, unfinished sweeps and the latest runs."""
    from rich.filesize import decimal

    from surg.search.cache_maintenance import prune_cache

    pruned = prune_cache(shared=shared, everything=everything)
    if as_json:
        print_json(pruned)
    else:
        print(f"Removed {pruned['removed']} entries, and freed {decimal(pruned['freed_bytes'])}.")
