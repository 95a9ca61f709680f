"""`surg sweep`, `surg status` and `surg ui`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from surg.cli.options import (
    ConcurrencyOption,
    DataOption,
    EvalDataOption,
    FromOption,
    GpuShareOption,
    PresetOption,
    SeedOption,
    SetOption,
    parse_overrides,
    resolve_from_option,
    split_assignments,
)
from surg.cli.output import JsonOption, print_json, run_with_error_handling
from surg.cli.summaries import print_dry_run, print_next_steps, print_sweep, print_sweeps


def sweep(
    space: Annotated[
        str,
        Argument(
            help="A built-in space, such as dwf, or a YAML file. With --param, also a recipe."
        ),
    ],
    data: DataOption = "phantom",
    name: Annotated[
        str | None, Option(help="The same name continues a sweep. Default: SPACE-DATA.")
    ] = None,
    trials: Annotated[
        int | None,
        Option(
            min=1,
            max=100_000,
            help="Stop at this many finished trials. Default: 20, or no limit with --timeout.",
        ),
    ] = None,
    param: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=VALUES",
            help="Search this key too, over A,B,C or LOW:HIGH, LOW:HIGH:log or LOW:HIGH:STEP.",
        ),
    ] = None,
    folds: Annotated[
        int | None,
        Option(metavar="K", help="Cross-validate on K folds; 0 for none. Default: the space's."),
    ] = None,
    preset: PresetOption = None,
    assignments: SetOption = None,
    seed: SeedOption = None,
    parent: FromOption = None,
    eval_data: EvalDataOption = None,
    timeout: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="Stop after this long.")
    ] = None,
    workers: Annotated[
        int | None, Option(min=1, help="Data-parallel workers for each long training.")
    ] = None,
    gpu_share: GpuShareOption = None,
    concurrency: ConcurrencyOption = None,
    confirm: Annotated[
        int | None,
        Option(min=1, metavar="K", help="Then rerun the top K and the baseline; rank by the mean."),
    ] = None,
    confirm_on: Annotated[
        Literal["seeds", "folds"], Option(help="What changes between reruns.")
    ] = "seeds",
    repeats: Annotated[
        int | None, Option(min=1, max=100, help="Reruns per trial. Default: 3 seeds, or 5 folds.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show what is cached, and estimate time and disk.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Search a space. Kill it at any time; the same command continues it."""
    from surg import api

    data, inherited = resolve_from_option(parent, data, eval_data)
    overrides = inherited | parse_overrides(assignments, seed)
    if workers:
        overrides["workers"] = workers
    result = api.sweep(
        space,
        data=data,
        name=name,
        trials=trials,
        param=split_assignments(param, "--param"),
        folds=folds,
        preset=preset,
        set=overrides,
        timeout=timeout,
        gpu_share=gpu_share,
        concurrency=concurrency,
        confirm=confirm,
        confirm_on=confirm_on,
        repeats=repeats,
        dry_run=dry_run,
    )
    if as_json:
        print_json(result)
    elif dry_run:
        print_dry_run(result)
    else:
        print_sweep(result)
        print_next_steps(result)


def sweep_script(space: str) -> None:
    """Run `surg sweep SPACE` with this process's arguments. The scripts in `sweeps/` call it."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(sweep)
    script, *arguments = sys.argv
    run_with_error_handling(lambda: app([space, *arguments], prog_name=Path(script).name))


def status(
    name: Annotated[str | None, Argument(metavar="[SWEEP]", help="Default: list all.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show a sweep's best trials and its failures, or list the sweeps."""
    from surg import api
    from surg.search.record import sweep_names

    if name is None:
        summaries = [api.status(sweep_name) for sweep_name in sweep_names()]
        if as_json:
            print_json({"sweeps": summaries})
        else:
            print_sweeps(summaries)
    elif as_json:
        print_json(api.status(name))
    else:
        print_sweep(api.status(name))


def ui(
    port: Annotated[
        int, Option(min=1, max=65535, help="If it is taken, a free port is used.")
    ] = 5000,
) -> None:
    """Browse sweeps, stages and models in the MLflow UI, on this machine only."""
    from surg.execution.local import free_port
    from surg.search.mlflow_sync import sync_all_sweeps
    from surg.tracking.store import uses_tracking_server
    from surg.tracking.ui import serve_ui, ui_url, view_urls

    run_ids = sync_all_sweeps()
    port = free_port(port)
    address = ui_url(port)
    if uses_tracking_server():
        print(f"MLflow is at {address}")
    else:
        print(f"MLflow is at {address} in a moment. Ctrl-C stops it.")
    for name, link in view_urls(address, run_ids).items():
        print(f"  {name}, best first: {link}")
    if not uses_tracking_server():
        serve_ui(port)
