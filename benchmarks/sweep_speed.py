"""A sweep beside stock Ray Tune + Train and beside a hand-written loop, in one run.

    python benchmarks/sweep_speed.py --data endoscapes --space dwf --trials 100

Every arm starts from the same saved upstream stages, tries the same configurations, and must give
the same scores. Time per trial leaves out an arm's start and its first trial; the total has both.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from measure import ROOT, measure

from surg.data.store import dataset_by_id
from surg.home import surg_home
from surg.pipeline.config import build_recipe, parse_assignments
from surg.pipeline.runner import Runner
from surg.progress import Progress
from surg.search.define import define_sweep, read_space, space_file
from surg.search.record import open_sweep
from surg.training.device import best_precision

# In mIoU points. Retraining on features from batches of another size rounds differently.
TOLERANCE = {"dwf": 0.01, "cdl": 1.0, "blend": 1.0}
LAST_SHARED = {"dwf": "rebalance", "cdl": "blend", "blend": "inpaint"}
LIBRARY_DEFAULTS = {"GOMP_SPINCOUNT": 300_000}  # which importing surg would otherwise change
API_CALL = "import sys, json, surg; surg.sweep(**json.loads(sys.argv[1]))"


def save_upstream(options):
    overrides = parse_assignments(options.set)
    definition = define_sweep(read_space(space_file(options.space)), options.data, None, overrides)
    recipe = build_recipe("surgcss", definition.trial_values(definition.space.baseline))
    with Progress() as progress:
        runner = Runner(report=progress)
        precision = best_precision(runner.workspace.device)
        plan = recipe.plan(dataset_by_id(definition.dataset_id), precision)
        entries = runner.run(plan).entries
    folders = {n: runner.cache.root / e.key / e.manifest.attempt for n, e in entries.items()}
    shared = list(folders)[: list(folders).index(LAST_SHARED[options.space]) + 1]
    job = {
        "values": definition.values,
        "dataset_id": definition.dataset_id,
        "precision": precision,
        "saved": {n: str(folder) for n, folder in folders.items()},
        "ranges": {k: (p.low, p.high) for k, p in definition.space.params.items() if p.high},
    }
    job["saved"]["model"] = job["saved"][plan[-1].parents["model"]]
    return job, [folders[name].parent for name in shared]


def run_ours(interface, options, home, upstream):
    """In a new home that holds the data and the upstream stages, and nothing else."""
    shutil.copytree(surg_home() / "datasets", home / "datasets", copy_function=os.link)
    for folder in upstream:
        shutil.copytree(folder, home / "cache" / folder.name, copy_function=os.link)
    flags = ["--data", options.data, "--name", "timed", "--trials", options.trials]
    flags += [part for assignment in options.set for part in ("--set", assignment)]
    if interface == "surg sweep":
        measured = measure("surg", "sweep", options.space, *flags, SURG_HOME=home)
    elif interface == "Python API":
        call = {"space": options.space, "data": options.data, "name": "timed"}
        call |= {"trials": options.trials, "set": parse_assignments(options.set)}
        measured = measure(sys.executable, "-c", API_CALL, json.dumps(call), SURG_HOME=home)
    else:
        head = measure("surg", "cluster", "up", "--json", SURG_HOME=home).json()
        try:
            submit = ["ray", "job", "submit", "--address", head["jobs_url"], "--"]
            measured = measure(
                *submit, f"sweeps/{options.space}_search.py", *flags, also=head["pid"]
            )
        finally:
            measure("surg", "cluster", "down", SURG_HOME=home)
    real_home, os.environ["SURG_HOME"] = surg_home(), str(home)
    trials = open_sweep("timed").trials()
    os.environ["SURG_HOME"] = str(real_home)
    ends = [trial.ended.timestamp() for trial in trials]
    row = describe(interface, measured, [trial.value for trial in trials], ends)
    row["to_first_trial"] = ends[0] - trials[0].outcome.seconds - measured.started
    row["stages_per_trial"] = sum(t.outcome.seconds for t in trials[1:]) / (len(trials) - 1)
    return row, [trial.params for trial in trials]


def run_peer(name, script, job, scratch):
    (job_file := scratch / f"{name}.json").write_text(json.dumps(job))
    measured = measure(sys.executable, ROOT / "benchmarks" / script, job_file, **LIBRARY_DEFAULTS)
    return describe(name, measured, **measured.json())


def describe(arm, measured, values, ends):
    return {
        "arm": arm,
        "trials": len(values),
        "per_trial": (ends[-1] - ends[0]) / (len(ends) - 1),
        "total": measured.seconds,
        "peak_gb": measured.peak_gb,
        "values": values,
    }


def compare(options):
    job, upstream = save_upstream(options)
    with tempfile.TemporaryDirectory(dir=surg_home()) as scratch:
        rows = []
        for number, interface in enumerate(options.interfaces):
            row, job["configurations"] = run_ours(
                interface, options, Path(scratch, str(number)), upstream
            )
            rows.append(row)
        for name, script, count in (
            ("by hand", "by_hand.py", options.hand_trials or options.trials),
            ("stock", "stock.py", options.stock_trials),
        ):
            if count:
                some = job | {"configurations": job["configurations"][:count]}
                rows.append(run_peer(name, script, some, Path(scratch)))
    reference = rows[0]["values"]
    for row in rows:
        row["largest_difference"] = max(
            abs(a - b) for a, b in zip(row.pop("values"), reference, strict=False)
        )
        if row["largest_difference"] > TOLERANCE[options.space]:
            sys.exit(f"The scores differ: {row}")
    return rows


def parser():
    parser = argparse.ArgumentParser(description=__doc__)
    interfaces = ["surg sweep", "ray job submit", "Python API"]
    parser.add_argument("--data", default="phantom")
    parser.add_argument("--space", default="dwf", choices=TOLERANCE)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--hand-trials", type=int, help="default: --trials")
    parser.add_argument("--stock-trials", type=int, default=4)
    parser.add_argument("--interfaces", nargs="+", default=interfaces, choices=interfaces)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    return parser


if __name__ == "__main__":
    for row in compare(parser().parse_args()):
        print({key: round(x, 4) if isinstance(x, float) else x for key, x in row.items()})
