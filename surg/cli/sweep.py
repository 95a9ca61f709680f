"""`surg sweep`, `surg status` and `surg ui`."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from surg.cli.options import (
    DataOption,
    EvalDataOption,
    FromOption,
    PresetOption,
    SeedOption,
    SetOption,
    overrides,
    teaching,
)
from surg.cli.output import JsonOption, print_json, print_table, run_reporting_mistakes
from surg.report.wording import count_states

TRIALS_SHOWN = 10


def sweep(
    space: Annotated[str, Argument(help="A built-in space, such as dwf, or a YAML file.")],
    data: DataOption = "phantom",
    name: Annotated[
        str | None, Option(help="The same name continues a sweep. Default: SPACE-DATA.")
    ] = None,
    trials: Annotated[
        int, Option(min=1, max=100_000, help="Stop once the sweep has this many finished trials.")
    ] = 20,
    preset: PresetOption = None,
    assignments: SetOption = None,
    seed: SeedOption = None,
    parent: FromOption = None,
    eval_data: EvalDataOption = None,
    timeout: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="Stop after this long.")
    ] = None,
    workers: Annotated[
        int | None, Option(min=1, help="Ranks that share each long training: --set workers=N.")
    ] = None,
    gpu_share: Annotated[
        float | None,
        Option(min=0, max=1, help="Of a GPU, per worker. Default: 1, or 0.25 for light trials."),
    ] = None,
    concurrency: Annotated[
        int | None, Option(min=1, help="Trials at once. Default: as many as the cluster holds.")
    ] = None,
    confirm: Annotated[
        int | None,
        Option(min=1, metavar="K", help="Then rerun the top K and the baseline; rank by the mean."),
    ] = None,
    confirm_on: Annotated[
        Literal["seeds", "folds"], Option(help="What is fresh in each rerun.")
    ] = "seeds",
    repeats: Annotated[
        int | None, Option(min=1, max=100, help="Reruns of each. Default: 3 seeds, or all folds.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show what is cached, and estimate time and disk.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Search a space. Kill it at any time; the same command continues it."""
    from surg.search.driver import run_sweep
    from surg.search.request import request_sweep
    from surg.search.results.summary import summarise

    data, inherited = teaching(parent, data, eval_data)
    values = inherited | overrides(assignments, seed) | ({"workers": workers} if workers else {})
    name, definition, budget = request_sweep(
        space,
        data,
        name,
        preset,
        values,
        trials=trials,
        timeout=timeout,
        gpu_share=gpu_share,
        concurrency=concurrency,
        confirm=confirm,
        confirm_on=confirm_on,
        repeats=repeats,
    )
    if dry_run:
        from surg.search.forecast import forecast

        (print_json if as_json else _print_forecast)(forecast(name, definition, budget))
        return
    summary = summarise(run_sweep(name, definition, budget))
    if as_json:
        print_json(summary)
    else:
        print_sweep(summary)
        print(f"Browse: surg ui\nReport: surg report {name}\nPromote: surg promote {name}")


def _print_forecast(forecast: dict[str, Any]) -> None:
    from rich.filesize import decimal

    from surg.progress import duration

    reruns = f" and {forecast['reruns']} reruns" if forecast["reruns"] else ""
    print(f"Sweep {forecast['name']} would run {forecast['trials']} trials{reruns}.")
    rows = [
        [stage["stage"], stage["cached"], stage["to_compute"]]
        + (
            [stage["seconds_each"], decimal(stage["bytes_each"])]
            if stage["known_by"]
            else ["?"] * 2
        )
        + [stage["known_by"] or "-"]
        for stage in forecast["stages"]
    ]
    if not rows:
        return
    print_table(["stage", "cached", "to compute", "seconds each", "disk each", "known by"], rows)
    print(
        f"{'At most about' if forecast['is_upper_bound'] else 'About'} "
        f"{duration(forecast['seconds'])} for one worker, and {decimal(forecast['bytes'])} of disk."
    )
    if unknown := forecast["unknown"]:
        print(f"That leaves out {', '.join(unknown)}. Give the rehearsal longer with --timeout.")


def sweep_script(space: str) -> None:
    """The whole of a script in `sweeps/`."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(sweep)
    run_reporting_mistakes(lambda: app([space, *sys.argv[1:]], prog_name=Path(sys.argv[0]).name))


def status(
    name: Annotated[str | None, Argument(metavar="[SWEEP]", help="Default: list all.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show a sweep's best trials and its failures, or list the sweeps."""
    from surg.search.record import open_sweep, sweep_names
    from surg.search.results.summary import summarise

    if name is not None:
        (print_json if as_json else print_sweep)(summarise(open_sweep(name)))
        return
    sweeps = [summarise(open_sweep(name)) for name in sweep_names()]
    if as_json:
        print_json({"sweeps": sweeps})
    elif not sweeps:
        print("There are no sweeps yet. Try: surg sweep dwf")
    else:
        rows = [
            [s["name"], s["data"], _progress(s), s["best"]["value"] if s["best"] else "-"]
            for s in sweeps
        ]
        print_table(["sweep", "data", "trials", "best"], rows)


def _progress(summary: dict[str, Any]) -> str:
    return count_states(trial["state"] for trial in summary["trials"])


def print_sweep(summary: dict[str, Any]) -> None:
    objective, trials = summary["objective"], summary["trials"]
    print(f"Sweep {summary['name']} on {summary['data']}: {_progress(summary)}")
    complete = [trial for trial in trials if trial["state"] == "COMPLETE"]
    complete.sort(key=lambda trial: trial["value"], reverse=objective["direction"] == "maximize")
    shown = [trial for at, trial in enumerate(complete) if at < TRIALS_SHOWN or not trial["number"]]
    if front := summary["front"]:
        print(f"The Pareto front has {len(front)}. Take one with: surg promote --trial N")
        shown = [trial for trial in complete if trial["number"] in front or not trial["number"]]
    keys = list(dict.fromkeys(key for trial in trials for key in trial["params"]))
    rows = [
        [
            _trial_name(trial["number"])
            + ", beaten" * bool(front and trial["number"] not in front),
            *trial["values"],
            *(_cell(trial["params"].get(key, "-")) for key in keys),
            trial["seconds"],
        ]
        for trial in shown
    ]
    if rows:
        metrics = [each["metric"] for each in (objective, *summary["against"])]
        print_table(["trial", *metrics, *keys, "seconds"], rows)
    if summary["confirmation"] and summary["confirmation"]["ranking"]:
        _print_confirmation(summary["confirmation"], objective["metric"])
    for verdict in (summary["verdict"], *summary["test_verdicts"]):
        print(f"Verdict on {verdict['split']}: {verdict['text']}")
    failed = [trial for trial in trials if trial["error"]]
    for trial in failed[-TRIALS_SHOWN:]:
        print(f"Trial {trial['number']} failed: {trial['error']}")
    if failed and failed[-1]["traceback"]:
        print(f"\nThe last failure, in full:\n{failed[-1]['traceback']}")


def _print_confirmation(confirmation: dict[str, Any], metric: str) -> None:
    ranking = confirmation["ranking"]
    changes = [f"{key} {value}" for fresh in confirmation["fresh"] for key, value in fresh.items()]
    rows = [
        [
            _trial_name(each["number"]),
            *("-" if x is None else x for x in [each["mean"], *each["scores"]]),
        ]
        for each in ranking
    ]
    print_table(["trial", "mean", *changes], rows, f"Confirmation: {metric}")
    if stages := dict.fromkeys(stage for each in ranking for stage in each["reseeded"]):
        print(f"Reseeded, or fed by a reseeded stage: {', '.join(stages)}")


def _trial_name(number: int) -> str:
    return str(number or "0 (baseline)")


def _cell(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def ui(port: Annotated[int, Option(min=1, max=65535, help="Or the next best.")] = 5000) -> None:
    """Browse sweeps, stages and models in the MLflow UI, on this machine only."""
    from surg.search.execution.head import free_port
    from surg.search.mirror import catch_up
    from surg.search.record import open_sweep, sweep_names
    from surg.tracking.ui import is_served, serve_ui, ui_address, view_addresses

    for name in (names := sweep_names()):
        catch_up(open_sweep(name))
    address = ui_address(port := free_port(port))
    print(f"MLflow is at {address}" + ("" if is_served() else " in a moment. Ctrl-C stops it."))
    for name, link in view_addresses(address, names).items():
        print(f"  {name}, best first: {link}")
    if not is_served():
        serve_ui(port)
