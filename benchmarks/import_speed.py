"""The rate and memory of `surg data import`, against decoding the same files and doing no more.

    python -m benchmarks.import_speed FRAMES_CSV --frames 2000 9000 27000

The frames that the table lists are repeated, as links, up to each count. Every measurement runs
in a process of its own. The bare rate is the better of a thread pool and a process pool.
"""

import argparse
import csv
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

FRAMES_PER_VIDEO = 400  # about as in the 18-class benchmark
ARMS = ("threads", "processes", "import")


def listed_files(table: Path) -> list[tuple[Path, Path]]:
    with table.open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    return [(table.parent / row["image"], table.parent / row["mask"]) for row in rows]


def as_png(pairs: list[tuple[Path, Path]], folder: Path) -> list[tuple[Path, Path]]:
    """Some of the frames in the size and encoding of EndoVis."""
    copies = []
    for number, (image, mask) in enumerate(pairs[:: max(1, len(pairs) // 20)]):
        copies.append((folder / f"image{number}.png", folder / f"mask{number}.png"))
        Image.open(image).resize((1280, 1024), Image.Resampling.BICUBIC).save(copies[-1][0])
        Image.open(mask).resize((1280, 1024), Image.Resampling.NEAREST).save(copies[-1][1])
    return copies


def write_table(pairs: list[tuple[Path, Path]], count: int, folder: Path) -> Path:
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


def run_arm(arm: str, table: Path) -> dict[str, float]:
    from surg.data.importing import import_dataset
    from surg.data.importing.decoding import core_count

    start = time.perf_counter()
    if arm == "import":
        import_dataset([table], "benchmark")
    else:
        with (ThreadPoolExecutor if arm == "threads" else ProcessPoolExecutor)(
            core_count()
        ) as pool:
            sum(pool.map(decode, listed_files(table), chunksize=16))
    seconds = time.perf_counter() - start
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return {
        "seconds": seconds,
        "cpu_seconds": sum(usage.ru_utime + usage.ru_stime for usage in usages),
        "peak_mb": usages[0].ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3),
    }


def measure(table: Path, arms: tuple[str, ...], repeats: int) -> dict[str, dict[str, float]]:
    """Each arm's medians. The arms take turns, so that they meet the same load."""
    runs: dict[str, list[dict[str, float]]] = {arm: [] for arm in arms}
    for arm in arms * repeats:
        with tempfile.TemporaryDirectory() as home:
            command = [sys.executable, __file__, str(table), "--arm", arm]
            output = subprocess.check_output(command, env=os.environ | {"SURG_HOME": home})
        runs[arm].append(json.loads(output))
    return {
        arm: {key: round(statistics.median(run[key] for run in each), 2) for key in each[0]}
        for arm, each in runs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path, help="a frames.csv, with classes.csv beside it")
    parser.add_argument("--frames", type=int, nargs="+", default=[3000, 9000, 27000])
    parser.add_argument("--png", action="store_true", help="use 1280×1024 PNG copies")
    parser.add_argument("--import-only", action="store_true", help="skip the bare decoding")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--arm", choices=ARMS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.arm:
        print(json.dumps(run_arm(arguments.arm, arguments.table)))
        return
    for count in arguments.frames:
        with tempfile.TemporaryDirectory() as scratch:
            folder, pairs = Path(scratch), listed_files(arguments.table)
            shutil.copy(arguments.table.with_name("classes.csv"), folder)
            table = write_table(as_png(pairs, folder) if arguments.png else pairs, count, folder)
            chosen = ("import",) if arguments.import_only else ARMS
            arms = measure(table, chosen, arguments.repeats)
        result = {"frames": count, **arms}
        if not arguments.import_only:
            bare = min(arms["threads"]["seconds"], arms["processes"]["seconds"])
            result["share_of_bare_rate"] = round(bare / arms["import"]["seconds"], 2)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
