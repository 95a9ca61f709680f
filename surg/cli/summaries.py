"""Prints sweeps and their dry runs in the terminal."""

from typing import Any

from surg.cli.output import print_table
from surg.report.formatting import count_states

MAX_TRIALS_SHOWN = 10
MAX_PARAM_COLUMNS = 10


def print_dry_run(estimate: dict[str, Any]) -> None:
    """Print what a sweep would compute, and the time and disk space that it would take."""
    from rich.filesize import decimal

    from surg.progress import duration

    reruns = f" and {estimate['reruns']} reruns" if estimate["reruns"] else ""
    if time_limit := estimate["time_limit"]:
        print(
            f"Sweep {estimate['name']} would run until its {duration(time_limit)} are up. "
            f"One worker would finish about {estimate['trials']} trials{reruns}."
        )
    else:
        print(f"Sweep {estimate['name']} would run {estimate['trials']} trials{reruns}.")
    if not estimate["stages"]:
        return

    rows = []
    for stage in estimate["stages"]:
        cost = ["?", "?", "-"]
        if stage["known_by"]:
            source = "cache" if stage["known_by"] == "cache" else "estimate"
            cost = [stage["seconds_each"], decimal(stage["bytes_each"]), source]
        rows.append([stage["stage"], stage["cached"], stage["to_compute"], *cost])
    print_table(["stage", "cached", "to compute", "seconds each", "disk each", "source"], rows)

    about = "At most about" if estimate["is_upper_bound"] else "About"
    total_time = duration(estimate["seconds"])
    print(f"{about} {total_time} for one worker, and {decimal(estimate['bytes'])} of disk.")
    if time_limit and not estimate["trials"]:
        print("That is the cost of the next trial alone. Give at least as long with --timeout.")
    if unknown := estimate["unknown"]:
        print(f"That leaves out {', '.join(unknown)}. Give the estimate longer with --timeout.")


def print_sweeps(summaries: list[dict[str, Any]]) -> None:
    """Print a table with a row for each sweep."""
    if not summaries:
        print("There are no sweeps yet. Try: surg sweep dwf")
        return
    rows = []
    for summary in summaries:
        best_value = summary["best"]["value"] if summary["best"] else "-"
        rows.append([summary["name"], summary["data"], _describe_progress(summary), best_value])
    print_table(["sweep", "data", "trials", "best"], rows)


def print_sweep(summary: dict[str, Any]) -> None:
    """Print one sweep's best trials, its confirmation, its verdicts and its failures."""
    print(f"Sweep {summary['name']} on {summary['data']}: {_describe_progress(summary)}")
    _print_best_trials(summary)
    if summary["confirmation"] and summary["confirmation"]["ranking"]:
        _print_confirmation(summary["confirmation"], summary["objective"]["metric"])
    for verdict in (summary["verdict"], *summary["test_verdicts"]):
        print(f"Verdict on {verdict['split']}: {verdict['text']}")
    _print_failures(summary["trials"])


def print_next_steps(summary: dict[str, Any]) -> None:
    """Print the commands that can follow a sweep."""
    name = summary["name"]
    if summary["best"] and summary["best"]["only_background"]:
        print("Every trial predicts only background, so none is worth promoting. Train for longer.")
    elif summary["best"]:
        print(f"Browse: surg ui\nReport: surg report {name}\nPromote: surg promote {name}")
    else:
        print("No trial is complete yet. To continue, run it again with a longer --timeout.")


def _describe_progress(summary: dict[str, Any]) -> str:
    return count_states(trial["state"] for trial in summary["trials"])


def _print_best_trials(summary: dict[str, Any]) -> None:
    """Print the Pareto front if there is one, or else the top trials. The baseline is added."""
    objective = summary["objective"]
    complete = [trial for trial in summary["trials"] if trial["state"] == "COMPLETE"]
    complete.sort(key=lambda trial: trial["value"], reverse=objective["direction"] == "maximize")
    complete.sort(key=lambda trial: trial["only_background"])
    front = summary["front"]
    if front:
        print(f"The Pareto front has {len(front)}. Take one with: surg promote --trial N")
    best_numbers = front or [trial["number"] for trial in complete[:MAX_TRIALS_SHOWN]]
    shown_numbers = {0, *best_numbers}

    keys = list(dict.fromkeys(key for trial in summary["trials"] for key in trial["params"]))
    rows = []
    for trial in complete:
        if trial["number"] not in shown_numbers:
            continue
        name = _trial_name(trial["number"])
        if front and trial["number"] not in front:
            name += ", dominated"
        if trial["only_background"]:
            name += ", only background"
        params = [_format_param(trial["params"].get(key, "-")) for key in keys]
        if len(keys) > MAX_PARAM_COLUMNS:
            params = [_describe_changes(trial["params"], summary["trials"][0]["params"])]
        rows.append([name, *trial["values"], *params, trial["seconds"]])
    if rows:
        metrics = [objective["metric"], *(other["metric"] for other in summary["against"])]
        columns = keys if len(keys) <= MAX_PARAM_COLUMNS else ["changes from the baseline"]
        print_table(["trial", *metrics, *columns, "seconds"], rows)


def _describe_changes(params: dict[str, Any], baseline: dict[str, Any]) -> str:
    changed = {key: value for key, value in params.items() if baseline.get(key) != value}
    return " ".join(f"{key}={_format_param(value)}" for key, value in changed.items()) or "-"


def _print_confirmation(confirmation: dict[str, Any], metric: str) -> None:
    ranking = confirmation["ranking"]
    rerun_names = [
        ", ".join(f"{key} {value}" for key, value in changes.items())
        for changes in confirmation["fresh"]
    ]
    rows = [[_trial_name(trial["number"]), trial["mean"], *trial["scores"]] for trial in ranking]
    print_table(["trial", "mean", *rerun_names], rows, f"Confirmation: {metric}")
    reseeded_stages = dict.fromkeys(stage for trial in ranking for stage in trial["reseeded"])
    if reseeded_stages:
        print(f"Reseeded, or fed by a reseeded stage: {', '.join(reseeded_stages)}")


def _print_failures(trials: list[dict[str, Any]]) -> None:
    failed = [trial for trial in trials if trial["error"]]
    for trial in failed[-MAX_TRIALS_SHOWN:]:
        print(f"Trial {trial['number']} failed: {trial['error']}")
    if failed and failed[-1]["traceback"]:
        print(f"\nThe last failure, in full:\n{failed[-1]['traceback']}")


def _trial_name(number: int) -> str:
    return "0 (baseline)" if number == 0 else str(number)


def _format_param(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
