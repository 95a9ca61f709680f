"""Sweeps and their forecasts, as the terminal shows them."""

from typing import Any

from surg.cli.output import print_table
from surg.report.wording import count_states

TRIALS_SHOWN = 10


def print_forecast(forecast: dict[str, Any]) -> None:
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


def print_sweeps(sweeps: list[dict[str, Any]]) -> None:
    if not sweeps:
        print("There are no sweeps yet. Try: surg sweep dwf")
        return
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
