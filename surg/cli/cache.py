"""`surg cache`: the stage cache's disk use."""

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

    found = cache_status(shared=shared)
    if as_json:
        print_json(found)
        return
    rows = [
        [stage, usage["entries"], decimal(usage["bytes"]), decimal(usage["needed_bytes"])]
        for stage, usage in found["stages"].items()
    ]
    print_table(["stage", "entries", "size", "needed"], rows)
    print(f"{decimal(found['bytes'])} in all; prune would free {decimal(found['freeable_bytes'])}.")


@app.command()
def prune(
    shared: SharedOption = False,
    everything: Annotated[bool, Option("--all", help="Kept results' stages too.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Free all but the stages of baselines, winners, unfinished sweeps and the latest runs."""
    from rich.filesize import decimal

    from surg.search.cache_maintenance import prune_cache

    done = prune_cache(shared=shared, everything=everything)
    if as_json:
        print_json(done)
    else:
        print(f"Removed {done['removed']} entries, and freed {decimal(done['freed_bytes'])}.")
