"""Score every incremental method with and without rebalancing, and ablate our recipe.

    python -m benchmarks.methods_table --data endoscapes --jobs 12

Each table is a call to `surg.compare`, so the same command continues an interrupted run. The test
split is scored only with `--test`.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Any

import torch

import surg
from surg.continual.methods import method_names
from surg.data.phantom import default_preset
from surg.engine.cache import StageCache
from surg.engine.dotted_keys import Values, parse_assignments
from surg.errors import StoppedError, UserError
from surg.recipes.surgcss.presets import PUBLISHED_REBALANCING
from surg.report.comparison import as_markdown
from surg.report.formatting import format_exact
from surg.search.record import open_sweep

DEFAULT_METHODS = [name for name in method_names() if name != "ridge"]  # it needs a frozen encoder
MULTI_SEED_METHODS = ("ft", "mib", "plop", "ewf", "offline")  # the others get one seed
ABLATED_METHOD = "mib"

NO_REBALANCING = "Alone"
OURS = "SurgCSS, ours"
REPLAY = {"replay.enabled": True}
VARIANTS: dict[str, Values] = {
    NO_REBALANCING: {"rebalance.enabled": False},
    "SurgCSS, paper's": PUBLISHED_REBALANCING,
    OURS: {},
    "Replay": REPLAY,
}
ABLATIONS: list[Values] = [
    {"rebalance.dice": 0},
    {"rebalance.alpha": 0},
    {"rebalance.calibration": 0.5},
    {"rebalance.coarse_loss": False},
    {"rebalance.freeze_norm": False},
    {"blend.mode": "class_aware"},
    {"blend.shift": None},
    {"blend.flip": True},
    {"blend.colour_match": 0},
    {"blend.feather": True},
    {"memory.choice": "diverse"},
    {"memory.per_class": 10, "inpaint.count": 50},
    {"fuse.mode": "none"},
    REPLAY | {"replay.pseudo_labels": "none"},
    REPLAY | {"replay.pseudo_labels": "final"},
    REPLAY | {"blend.rotation": 10},
    {"rebalance.after": "each"},
]


def method_variants(methods: Sequence[str]) -> dict[str, Values]:
    """Return each method with each kind of rebalancing. Offline training needs none."""
    return {
        f"{method}: {name}": {"incremental.method": method} | values
        for method in methods
        for name, values in VARIANTS.items()
        if method != "offline" or name == NO_REBALANCING
    }


def ablation_variants() -> dict[str, Values]:
    """Return our recipe, against which the others are tested, and then each change to it."""
    variants = {OURS: VARIANTS[OURS]} | VARIANTS
    for values in ABLATIONS:
        name = " ".join(f"{key}={format_exact(value)}" for key, value in values.items())
        variants[name] = values
    return {
        name: {"incremental.method": ABLATED_METHOD} | values for name, values in variants.items()
    }


def print_comparison(title: str, result: dict[str, Any]) -> None:
    print(f"### {title}\n\n{as_markdown(result).decode()}")
    if result["failed"]:  # an incomplete table must not pass for a complete one
        raise StoppedError("\n".join(result["failed"]))


def print_memory_sizes(result: dict[str, Any]) -> None:
    """Print the mean size of each variant's memory and backgrounds."""
    cache = StageCache()
    trials = open_sweep(result["name"]).trials()

    def megabytes(number: int) -> float:
        keys = trials[number].outcome.stages
        entries = [cache.find(keys[stage]) for stage in ("memory", "inpaint") if stage in keys]
        files = [entry.path(file) for entry in entries if entry for file in entry.outputs]
        return sum(file.stat().st_size for file in files) / 1e6

    print("| Variant | Memory, MB |\n| --- | ---: |")
    for row in result["rows"]:
        print(f"| {row['variant']} | {fmean(map(megabytes, row['trials'])):.1f} |")


def measure(options: argparse.Namespace) -> None:
    compare = partial(
        surg.compare,
        "surgcss",
        data=options.data,
        preset=options.preset or default_preset(options.data) or "small",
        set=parse_assignments(options.set),
        concurrency=options.jobs,
        gpu_share=1 / options.jobs if torch.cuda.is_available() else None,
    )
    multi_seed = [method for method in MULTI_SEED_METHODS if method in options.methods]
    others = [method for method in options.methods if method not in multi_seed]
    for split in ("val", "test") if options.test else ("val",):
        for methods, seeds in ((multi_seed, options.seeds), (others, 1)):
            if methods:
                variants = method_variants(methods)
                result = compare(variants=variants, seeds=seeds, split=split, per_class=False)
                print_comparison(f"{split}: {', '.join(methods)}", result)
    if ABLATED_METHOD in options.methods:
        result = compare(variants=ablation_variants(), seeds=options.seeds)
        print_comparison(f"val: changes to ours, on {ABLATED_METHOD}", result)
        print_memory_sizes(result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default="endoscapes")
    parser.add_argument("--preset")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--methods", nargs="+", default=DEFAULT_METHODS, choices=method_names())
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="trials that share a GPU")
    parser.add_argument("--test", action="store_true", help="also score the test split")
    try:
        measure(parser.parse_args())
    except (UserError, StoppedError) as error:
        parser.exit(2 if isinstance(error, UserError) else 1, f"{error}\n")


if __name__ == "__main__":
    main()
