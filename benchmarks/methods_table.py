"""Score every incremental method with and without rebalancing, and ablate our recipe.

    python -m benchmarks.methods_table --data endoscapes --jobs 12 --records rows.jsonl
    python -m benchmarks.methods_table --show rows.jsonl

It needs neither Ray nor MLflow, and uses a GPU if there is one. Stages are cached, so the same
command continues an interrupted run. The test split is scored only with `--test`.
"""

import argparse
import json
import multiprocessing
import platform
import sys
import traceback
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from statistics import mean, stdev

import torch

from surg.continual.methods import method_names
from surg.data.phantom import default_preset, find_dataset
from surg.engine.dotted_keys import Values, parse_assignments
from surg.errors import UserError
from surg.pipeline.loading import build_recipe, resolve_recipe
from surg.pipeline.runner import Runner
from surg.pipeline.workspace import Workspace
from surg.recipes.surgcss.presets import PUBLISHED_REBALANCING
from surg.training.device import best_precision

MULTI_SEED_METHODS = ("ft", "mib", "plop", "ewf", "offline")  # the others get one seed
AVERAGED_METHODS = ("mib", "plop", "ewf")
ABLATED_METHOD = "mib"

NO_REBALANCING = "Alone"
REPLAY = {"replay.enabled": True}
VARIANTS: dict[str, Values] = {
    NO_REBALANCING: {"rebalance.enabled": False},
    "SurgCSS, paper's": PUBLISHED_REBALANCING,
    "SurgCSS, ours": {},
    "Replay": REPLAY,
}
# The variants in a group share their blended set or memory, so one process runs them in turn.
ABLATIONS: list[list[Values]] = [
    [{"rebalance.dice": 0}, {"rebalance.alpha": 0}, {"rebalance.calibration": 0.5}],
    [{"rebalance.coarse_loss": False}, {"rebalance.freeze_norm": False}],
    [{"blend.mode": "class_aware"}, {"blend.shift": None}],
    [{"blend.flip": True}, {"blend.colour_match": 0}],
    [{"blend.feather": True}, {"memory.choice": "diverse"}],
    [{"memory.per_class": 10, "inpaint.count": 50}, {"fuse.mode": "none"}],
    [REPLAY | {"replay.pseudo_labels": "none"}, REPLAY | {"replay.pseudo_labels": "final"}],
    [REPLAY | {"blend.rotation": 10}],
    [{"rebalance.after": "each"}],
]


@dataclass(frozen=True)
class Result:
    method: str
    seed: int
    arm: str  # the variant's name
    metrics: dict[str, float]
    hardware: str


@dataclass(frozen=True)
class RunGroup:
    """The variants of one method and seed, which one process runs in turn."""

    method: str
    seed: int
    variants: dict[str, Values]
    test: bool


def format_settings(values: Values) -> str:
    assignments = (f"{key}={json.dumps(value)}".replace('"', "") for key, value in values.items())
    return f"`{' '.join(assignments)}`"


def plan_runs(methods: Sequence[str], seeds: int, *, test: bool) -> list[RunGroup]:
    """Return the runs for the table of methods, and then those for the ablations."""
    table = [
        RunGroup(
            method,
            seed,
            {NO_REBALANCING: VARIANTS[NO_REBALANCING]} if method == "offline" else VARIANTS,
            test,
        )
        for method in methods
        for seed in range(seeds if method in MULTI_SEED_METHODS else 1)
    ]
    # Those with a base step of their own go first, so that few processes wait for a shared one.
    table.sort(key=lambda group: group.method not in ("ft", "offline", "ewc", "lwf_mc", "rcil"))
    if ABLATED_METHOD not in methods:
        return table
    return table + [
        RunGroup(ABLATED_METHOD, seed, {format_settings(each): each for each in group}, test=False)
        for group in ABLATIONS
        for seed in range(seeds)
    ]


@cache
def process_runner(jobs: int) -> Runner:
    """Return this process's runner, so that its runs share a feature cache."""
    return Runner(workspace=Workspace(gpu_share=1 / jobs))


def run(group: RunGroup, data: str, shared_settings: Values, jobs: int) -> list[Result]:
    """Run each variant, and return its metrics and the size of its memory and backgrounds."""
    dataset = find_dataset(data)
    runner = process_runner(jobs)
    rows = []
    device = runner.workspace.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    for variant, values in group.variants.items():
        chosen = {"incremental.method": group.method, "seed": group.seed}
        recipe = build_recipe("surgcss", shared_settings | chosen | values)
        precision = recipe.resolve_precision(best_precision(device))
        plan = recipe.plan(dataset, precision)
        if group.test:
            stage = plan[-1].stage.model_copy(update={"split": "test"})
            plan.append(replace(plan[-1], name="test", stage=stage))
        entries = runner.run(plan).entries
        metrics = recipe.metrics(entries) | (entries["test"].metrics if group.test else {})
        stored = [entries[stage] for stage in ("memory", "inpaint") if stage in entries]
        files = [entry.path(file) for entry in stored for file in entry.outputs]
        metrics["megabytes"] = sum(file.stat().st_size for file in files) / 1e6
        rows.append(Result(group.method, group.seed, variant, metrics, f"{name}, {precision}"))
    return rows


def format_mean(rows: Iterable[Result], metric: str, *, spread: bool = False) -> str:
    values = [row.metrics[metric] for row in rows if metric in row.metrics]
    if not values:
        return "–"
    if spread and len(values) > 1:
        return f"{mean(values):.1f} ± {stdev(values):.1f}"
    return f"{mean(values):.1f}"


def markdown(title: str, header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    table = (f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *lines))
    return "\n".join([f"### {title}", "", *table, ""])


def methods_table(rows: list[Result], split: str) -> str:
    groups = {method: [method] for method in sorted({row.method for row in rows})}
    if groups.keys() >= set(AVERAGED_METHODS):
        groups[f"mean of {', '.join(AVERAGED_METHODS)}"] = list(AVERAGED_METHODS)
    lines = []
    for label, methods in groups.items():
        line = [label]
        for variant in VARIANTS:
            chosen = [row for row in rows if row.method in methods and row.arm == variant]
            old, new = (format_mean(chosen, f"{split}/miou_{part}") for part in ("old", "new"))
            overall = format_mean(chosen, f"{split}/miou", spread=len(methods) == 1)
            line.append(f"{overall} ({old} / {new})" if chosen else "–")
        lines.append(line)
    return markdown(f"{split}: mIoU (Old / New)", ["Method", *VARIANTS], lines)


def ablation_table(rows: list[Result]) -> str:
    ablated = [row for row in rows if row.method == ABLATED_METHOD]
    classes = [name for name in ablated[0].metrics if name.startswith("val/iou/")]
    lines = []
    for variant in [
        *VARIANTS,
        *(format_settings(values) for group in ABLATIONS for values in group),
    ]:
        chosen = [row for row in ablated if row.arm == variant]
        others = (format_mean(chosen, metric) for metric in (*classes, "megabytes"))
        lines.append([variant, format_mean(chosen, "val/miou", spread=True), *others])
    names = [name.removeprefix("val/iou/") for name in classes]
    return markdown(
        f"val: changes to ours, on {ABLATED_METHOD}", ["Recipe", "mIoU", *names, "MB"], lines
    )


def report(rows: list[Result]) -> str:
    parts = [f"Measured on: {'; '.join(sorted({row.hardware for row in rows}))}\n"]
    parts.append(methods_table(rows, "val"))
    if any("test/miou" in row.metrics for row in rows):
        parts.append(methods_table(rows, "test"))
    if any(row.method == ABLATED_METHOD for row in rows):
        parts.append(ablation_table(rows))
    return "\n".join(parts)


def measure(options: argparse.Namespace) -> list[Result]:
    """Run everything in a pool of processes, and write the records as they arrive."""
    _, shared_settings = resolve_recipe(
        "surgcss",
        preset=options.preset,
        default_preset=default_preset(options.data) or "small",
        overrides=parse_assignments(options.set),
    )
    find_dataset(options.data)  # makes the phantom once, and fails before any process starts
    groups = plan_runs(options.methods, options.seeds, test=options.test)
    rows = []
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        futures = [
            pool.submit(run, group, options.data, shared_settings, options.jobs) for group in groups
        ]
        for number, future in enumerate(as_completed(futures), 1):
            if error := future.exception():  # the other runs are still worth recording
                traceback.print_exception(error)
                continue
            rows += future.result()
            print(f"{number}/{len(groups)} done", file=sys.stderr)
            if options.records:
                options.records.write_text("".join(f"{json.dumps(asdict(row))}\n" for row in rows))
    for future in futures:
        future.result()  # but an incomplete table must not pass for a complete one
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default="endoscapes")
    parser.add_argument("--preset")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--methods", nargs="+", default=method_names(), choices=method_names())
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="processes that share the device")
    parser.add_argument("--test", action="store_true", help="also score the test split")
    parser.add_argument("--records", type=Path, help="write each run's metrics here")
    parser.add_argument("--show", type=Path, help="print the tables of such a file")
    options = parser.parse_args()
    if options.show:
        lines = options.show.read_text().splitlines()
        print(report([Result(**json.loads(line)) for line in lines]))
        return
    try:
        print(report(measure(options)))
    except UserError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
