"""Measures the speed and memory of `surg data import`, against only decoding the same files.

    python -m benchmarks.import_speed FRAMES_CSV --frames 2000 9000 27000

The frames that the table lists are repeated, as links, up to each count. Every measurement runs
in a process of its own. The baseline is the better of a thread pool and a process pool.
"""

import argparse
import csv
import json
import multiprocessing
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

FRAMES_PER_VIDEO = 400  # about as in the 18-class benchmark
VARIANTS = ("threads", "processes", "import")


def listed_files(table: Path) -> list[tuple[Path, Path]]:
    with table.open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    return [(table.parent / row["image"], table.parent / row["mask"]) for row in rows]


def as_png(pairs: list[tuple[Path, Path]], folder: Path) -> list[tuple[Path, Path]]:
    """Save some of the frames in the size and encoding of EndoVis, and return their paths."""
    copies = []
    for number, (image, mask) in enumerate(pairs[:: max(1, len(pairs) // 20)]):
        image_copy, mask_copy = folder / f"image{number}.png", folder / f"mask{number}.png"
        copies.append((image_copy, mask_copy))
        Image.open(image).resize((1280, 1024), Image.Resampling.BICUBIC).save(image_copy)
        Image.open(mask).resize((1280, 1024), Image.Resampling.NEAREST).save(mask_copy)
    return copies


def write_table(pairs: list[tuple[Path, Path]], count: int, folder: Path) -> Path:
    """Write a frames.csv of `count` frames, which are links that repeat the given files."""
    lines = ["image,mask,video"]
    for number in range(count):
        image, mask = pairs[number % len(pairs)]
        names = f"{number}{image.suffix}", f"{number}_mask{mask.suffix}"
        for name, target in zip(names, (image, mask), strict=True):
            (folder / name).symlink_to(target.resolve())
        lines.append(",".join([*names, str(number // FRAMES_PER_VIDEO)]))
    (folder / "frames.csv").write_text("\n".join(lines), "utf-8")
    return folder / "frames.csv"


def decode(pair: tuple[Path, Path]) -> int:
    with Image.open(pair[0]) as image, Image.open(pair[1]) as mask:
        rgb = image if image.mode == "RGB" else image.convert("RGB")
        return np.asarray(rgb).size + np.asarray(mask).size


def start_pool(variant: str, workers: int) -> Executor:
    if variant == "threads":
        return ThreadPoolExecutor(workers)
    # The default fork server starts slowly, and hides its workers' CPU time.
    return ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))


def run_variant(variant: str, table: Path) -> dict[str, float]:
    from surg.cores import usable_cores
    from surg.data.importing import import_dataset

    start = time.perf_counter()
    if variant == "import":
        import_dataset([table], "benchmark")
    else:
        with start_pool(variant, usable_cores()) as pool:
            sum(pool.map(decode, listed_files(table), chunksize=16))
    seconds = time.perf_counter() - start
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return {
        "seconds": seconds,
        "cpu_seconds": sum(usage.ru_utime + usage.ru_stime for usage in usages),
        "peak_mb": usages[0].ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3),
    }


def measure(table: Path, variants: tuple[str, ...], repeats: int) -> dict[str, dict[str, float]]:
    """Return each variant's medians. The variants take turns, so they run under equal load."""
    runs: dict[str, list[dict[str, float]]] = {variant: [] for variant in variants}
    for variant in variants * repeats:
        with tempfile.TemporaryDirectory() as home:
            command = [sys.executable, __file__, str(table), "--variant", variant]
            output = subprocess.check_output(command, env=os.environ | {"SURG_HOME": home})
        runs[variant].append(json.loads(output))
    return {
        variant: {
            key: round(statistics.median(run[key] for run in results), 2) for key in results[0]
        }
        for variant, results in runs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path, help="a frames.csv, with classes.csv beside it")
    parser.add_argument("--frames", type=int, nargs="+", default=[3000, 9000, 27000])
    parser.add_argument("--png", action="store_true", help="use 1280×1024 PNG copies")
    parser.add_argument("--import-only", action="store_true", help="skip the decode-only baseline")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--variant", choices=VARIANTS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.variant:
        print(json.dumps(run_variant(arguments.variant, arguments.table)))
        return
    for count in arguments.frames:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            pairs = listed_files(arguments.table)
            if arguments.png:
                pairs = as_png(pairs, folder)
            shutil.copy(arguments.table.with_name("classes.csv"), folder)
            table = write_table(pairs, count, folder)
            chosen = ("import",) if arguments.import_only else VARIANTS
            variants = measure(table, chosen, arguments.repeats)
        result = {"frames": count, **variants}
        if not arguments.import_only:
            bare = min(variants["threads"]["seconds"], variants["processes"]["seconds"])
            result["share_of_bare_rate"] = round(bare / variants["import"]["seconds"], 2)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
