"""Run the speed benchmarks, and write their tables into docs/benchmarks.md.

    python -m benchmarks.run --real FRAMES_CSV    # about an hour on two cores
    python -m benchmarks.run --only dwf           # one table

Nothing else should be running.
"""

import argparse
import json
import os
import re
import statistics
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks import contests
from benchmarks.inputs import SCALES, SMALL_PRESET, Input, surgcss_input
from benchmarks.measure import ROOT, measure
from benchmarks.sweep_speed import (
    INTERFACES,
    compare,
    new_home,
    run_ours,
    running_head,
    save_upstream,
)

PAGE = ROOT / "docs" / "benchmarks.md"
REPEATS = 3
MIN_RATIOS = {
    "dwf": {"stock": 40, "by hand": 5},
    "cdl": {"stock": 5, "by hand": 3},
    "blend": {"by hand": 2},
    "prompt": {"by hand": 20},
    "training": {"mib": 1.5, "plop": 1.5, "rosis": 1.3, "inpainting": 1.3},
}
MAX_OVERHEAD_MS = 50
MAX_START_SECONDS = 8
MAX_COMMAND_SECONDS = 2


def table(rows):
    header = list(dict.fromkeys(column for row in rows for column in row))
    cells = ([row.get(column, "") for column in header] for row in rows)
    lines = (header, ["---"] * len(header), *cells)
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def at_least(ratio, target):
    return f"{ratio:.1f}×" if ratio >= target else f"**{ratio:.2f}×, missed**"


def at_most(figure, target, digits=1):
    return f"{figure:.{digits}f}" if figure <= target else f"**{figure:.{digits}f}, missed**"


def gigabytes(peak):
    return f"{peak:.1f}" if peak >= 0.05 else "< 0.1"


def sweep_rows(kind, given):
    results = compare(getattr(contests, kind)(given))
    by_arm = {result.arm: result for result in results}
    for result in results:
        row = {"Input": given.label, "Arm": result.arm, "Trials": len(result.values)}
        row["s per trial"] = f"{result.per_trial:.3g}"
        if result.arm in INTERFACES:
            for peer, target in MIN_RATIOS[kind].items():
                row[f"Against {peer} (≥ {target}×)"] = at_least(
                    by_arm[peer].per_trial / result.per_trial, target
                )
            if floor := by_arm.get("stages alone"):
                row[f"Overhead, ms (≤ {MAX_OVERHEAD_MS})"] = at_most(
                    1000 * (result.per_trial - floor.per_trial), MAX_OVERHEAD_MS, 0
                )
        yield row | {
            "Whole run, s": f"{result.seconds:.0f}",
            "Peak GB": gigabytes(result.peak_gb),
            "Score difference": f"{result.difference(results[0]):.1g}",
        }


def training_rows(label):
    words = [sys.executable, "-m", "benchmarks.training_speed", "--videos", 12 * SCALES[label]]
    for line in measure(*words).output.splitlines():
        timed = json.loads(line)
        target = MIN_RATIOS["training"].get(timed["trainer"])
        yield {
            "Input": label,
            "Trainer": timed["trainer"],
            "Frames/s": f"{timed['frames_per_s']:.1f}",
            "Plain loop": f"{timed['plain']:.1f}",
            "Ratio": at_least(timed["ratio"], target or 0),
            "Target": f"{target}×" if target else "",
            "Mean loss": f"{timed['loss']:.3f}",
            "Plain loop's": f"{timed['plain_loss']:.3f}",
            "Peak GB": gigabytes(timed["peak_gb"]),
        }


def start_rows(label):
    """Time a sweep's start, after an untimed sweep has created the MLflow store."""
    contest = replace(contests.dwf(surgcss_input(label)), trials=dict.fromkeys(INTERFACES, 1))
    row = {"Input": label}
    with new_home(save_upstream(contest)[1]), running_head() as head:
        run_ours("ray job submit", contest, "untimed", head)
        for number, interface in enumerate(INTERFACES):
            result = run_ours(interface, contest, f"timed-{number}", head)
            seconds = result.first_began - result.started
            row[f"{interface}, s"] = at_most(seconds, MAX_START_SECONDS)
    yield row


def command_rows(label):
    given = surgcss_input(label)
    contest = replace(contests.dwf(given), trials={"surg sweep": 10 * given.scale})
    commands = {
        "status SWEEP": ["status", "timed"],
        "data show": ["data", "show", given.data],
        "run": ["run", "surgcss", "--data", given.data, *contest.set_flags],
    }
    with new_home(save_upstream(contest)[1]):
        run_ours("surg sweep", contest)
        for name, words in commands.items():
            measure("surg", *words)  # so that the run is a cached one
            runs = [measure("surg", *words) for _ in range(REPEATS)]
            seconds = statistics.median(run.seconds for run in runs)
            yield {
                "Input": label,
                "Command": f"`surg {name}`",
                f"s (≤ {MAX_COMMAND_SECONDS})": at_most(seconds, MAX_COMMAND_SECONDS, 2),
                "Peak GB": gigabytes(max(run.peak_gb for run in runs)),
            }


def real_rows(frames):
    if not measure("surg", "data", "list", "--json").output.count('"real"'):
        measure("surg", "data", "import", frames.absolute(), "--name", "real")
    return sweep_rows("dwf", Input(frames.absolute().parent.name, "real", SMALL_PRESET))


TABLES = {
    **{
        kind: lambda label, kind=kind: sweep_rows(kind, contests.INPUTS[kind](label))
        for kind in contests.INPUTS
    },
    "training": training_rows,
    "start": start_rows,
    "commands": command_rows,
}


def write(name, rows):
    text = table(rows)
    print(text, end="\n\n", flush=True)
    place = re.compile(rf"(<!-- {name} -->\n).*?(<!-- /{name} -->)", re.DOTALL)
    PAGE.write_text(place.sub(rf"\1{text}\n\2", PAGE.read_text("utf-8")), "utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=list(TABLES), choices=TABLES)
    parser.add_argument("--real", type=Path, help="a frames.csv, for a DWF sweep on real frames")
    parser.add_argument("--home", type=Path, default=ROOT / "build" / "benchmarks")
    options = parser.parse_args()
    os.environ["SURG_HOME"] = str(options.home.absolute())
    for name in options.only:
        write(name, [row for label in SCALES for row in TABLES[name](label)])
    if options.real:
        write("real", list(real_rows(options.real)))


if __name__ == "__main__":
    main()
