"""Run the speed benchmarks, and write their tables into docs/benchmarks.md.

    python benchmarks/run.py --data endoscapes              # about half an hour on two cores
    python benchmarks/run.py --data endoscapes --only dwf   # one table

Nothing else should be running.
"""

import argparse
import json
import re
import statistics
import sys

import sweep_speed
from measure import ROOT, measure

PAGE = ROOT / "docs" / "benchmarks.md"
REPEATS = 3
# A training trial takes a hundred times a fusion trial, so a few of them give a steady figure.
SWEEPS = {
    "dwf": ["--trials", "100", "--stock-trials", "3"],
    "cdl": ["--trials", "3", "--stock-trials", "0", "--interfaces", "surg sweep"],
    "blend": ["--trials", "4", "--stock-trials", "0", "--interfaces", "surg sweep"],
}


def table(header, rows):
    return "\n".join(
        f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows)
    )


def sweep_table(space, data):
    arguments = sweep_speed.parser().parse_args(["--data", data, "--space", space, *SWEEPS[space]])
    rows = sweep_speed.compare(arguments)
    peers = {row["arm"]: row for row in rows if "to_first_trial" not in row}

    def ahead(row, peer, figure):
        comparable = row["arm"] not in peers and peer in peers
        return f"{peers[peer][figure] / row[figure]:.1f}×" if comparable else ""

    columns = {
        "Arm": lambda row: row["arm"],
        "Trials": lambda row: row["trials"],
        "s per trial": lambda row: f"{row['per_trial']:.3g}",
        "Against stock": lambda row: ahead(row, "stock", "per_trial"),
        "Against by hand": lambda row: ahead(row, "by hand", "per_trial"),
        "Whole run, s": lambda row: f"{row['total']:.1f}",
        "Whole run against by hand": lambda row: ahead(row, "by hand", "total"),
        "Peak GB": lambda row: f"{row['peak_gb']:.1f}",
        "Largest difference in mIoU": lambda row: f"{row['largest_difference']:.2g}",
    }
    text = table(list(columns), ([cell(row) for cell in columns.values()] for row in rows))
    if space != "dwf":
        return text
    overheads = [
        [
            row["arm"],
            f"{row['to_first_trial']:.1f}",
            f"{1000 * row['stages_per_trial']:.0f}",
            f"{1000 * (row['per_trial'] - row['stages_per_trial']):.0f}",
        ]
        for row in rows
        if row["arm"] not in peers
    ]
    header = ["Interface", "s to the first trial", "ms of a trial in its stages", "ms outside them"]
    return f"{text}\n\n{table(header, overheads)}"


def training_table(data):
    output = measure(sys.executable, "-m", "benchmarks.training_speed", "--preset", "small").output
    rows = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return table(
        ["Trainer", "Frames/s", "Plain loop", "Ratio", "Mean loss", "Plain loop's"],
        (
            [
                row["trainer"],
                *(f"{row[name]:.1f}" for name in ("frames_per_s", "plain")),
                f"{row['ratio']:.2f}×",
                *(f"{row[name]:.3f}" for name in ("loss", "plain_loss")),
            ]
            for row in rows
        ),
    )


def commands_table(data):
    commands = [
        ["--help"],
        ["status"],
        ["data", "show", data, "--json"],
        ["run", "surgcss", "--data", data],
    ]
    rows = []
    for words in commands:
        measure("surg", *words)  # so that the run is a cached one
        seconds = statistics.median(measure("surg", *words).seconds for _ in range(REPEATS))
        rows.append([f"`surg {' '.join(words)}`", f"{seconds:.2f}"])
    return table(["Command", "s"], rows)


TABLES = {space: lambda data, space=space: sweep_table(space, data) for space in SWEEPS}
TABLES |= {"training": training_table, "commands": commands_table}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--only", nargs="+", default=list(TABLES), choices=TABLES)
    options = parser.parse_args()
    for name in options.only:
        print(text := TABLES[name](options.data), end="\n\n", flush=True)
        place = re.compile(rf"(<!-- {name} -->\n).*?(<!-- /{name} -->)", re.DOTALL)
        PAGE.write_text(place.sub(rf"\1{text}\n\2", PAGE.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    main()
