"""Times the default recipes on real frames, and scores them on validation and test.

    python -m benchmarks.foundation_table $SURG_TEST_DATA/endoscapes

It starts from an empty home, so the first run also decodes the frames and computes their features.
"""

import argparse
import csv
import json
import os
import tempfile
from pathlib import Path
from statistics import fmean, stdev

from xxhash import xxh3_128_hexdigest

from benchmarks.measure import measure
from surg.data.phantom import find_dataset
from surg.data.store.catalog import dataset_names
from surg.engine.dotted_keys import parse_assignments
from surg.inference.bundle import open_bundle
from surg.pipeline.loading import build_recipe, resolve_recipe
from surg.pipeline.runner import Runner
from surg.training.device import best_precision

TASK = "data.task=2-1"
ROWS = {  # name → pipeline, dataset and settings
    "segment": ("segment", "instruments", []),
    "segment, anatomy": ("segment", "anatomy", []),
    "surgcss, ridge": ("surgcss", "instruments", [TASK, "incremental.method=ridge"]),
    "surgcss": ("surgcss", "instruments", [TASK]),
    "surgcss, replay": ("surgcss", "instruments", [TASK, "replay.enabled=true"]),
}
COLUMNS = ("val/miou", "test/miou", "test/isi_iou", "test/presence_precision")
ANATOMY = ("cystic plate", "triangle", "cystic artery", "cystic duct", "gallbladder", "tool")

maps_by_batch = {}  # all models have the same frozen encoder, so test frames are encoded once


def import_datasets(source, folder):
    """Import the frames twice: with the instruments' masks, and with the anatomy's."""
    measure("surg", "data", "import", source / "frames.csv", "--name", "instruments")
    with (source / "frames.csv").open(encoding="utf-8") as file:
        frames = [
            [
                source / row["image"],
                source / "anatomy" / Path(row["mask"]).name,
                row["video"],
                row["split"],
            ]
            for row in csv.DictReader(file)
        ]
    tables = {
        "frames.csv": [["image", "mask", "video", "split"], *frames],
        "classes.csv": [["id", "name"], *enumerate(["background", *ANATOMY, "ignore"])],
    }
    for name, rows in tables.items():
        with (folder / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
    measure("surg", "data", "import", folder / "frames.csv", "--name", "anatomy")


def score_finished_run(pipeline, data, assignments):
    """Package a cached run's model. Return its val and test metrics, and its stages' times."""
    overrides = parse_assignments(assignments)
    recipe = build_recipe(
        *resolve_recipe(pipeline, preset=None, default_preset=None, overrides=overrides)
    )
    dataset = find_dataset(data)
    runner = Runner()
    precision = best_precision(runner.workspace.device)
    entries = runner.run(recipe.full_plan(dataset, precision, diagnose=False)).entries
    with tempfile.TemporaryDirectory() as folder:
        recipe.package(entries, dataset, Path(folder))
        segmenter = open_bundle(Path(folder))
        encode = segmenter.model.backbone.encode

        def encode_once(images):
            digest = xxh3_128_hexdigest(images.cpu().numpy())
            if digest not in maps_by_batch:
                maps_by_batch[digest] = encode(images)
            return maps_by_batch[digest]

        segmenter.model.backbone.encode = encode_once
        test_metrics, _counts = recipe.score_packaged(segmenter, entries, dataset, "test")
    seconds = {name: round(entry.manifest.seconds, 1) for name, entry in entries.items()}
    return recipe.metrics(entries) | test_metrics, seconds


def table_row(name, seeds):
    """Run one recipe with each seed, print each run as JSON, and return the table's row."""
    pipeline, data, settings = ROWS[name]
    runs = []
    for seed in range(seeds):
        assignments = [*settings, f"seed={seed}"]
        options = [f"--set={assignment}" for assignment in assignments]
        measured = measure("surg", "run", pipeline, "--data", data, *options)
        metrics, stages = score_finished_run(pipeline, data, assignments)
        scores = {column: metrics[column] for column in COLUMNS if column in metrics}
        runs.append(scores)
        figures = {"seconds": measured.seconds, "peak_gb": measured.peak_gb, "stages": stages}
        print(json.dumps({"run": name, "seed": seed} | scores | figures), flush=True)
    cells = [name]
    for column in COLUMNS:
        values = [run[column] for run in runs if column in run]
        cells.append(f"{fmean(values):.1f} ± {stdev(values):.1f}" if values else "")
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--seeds", type=int, default=3, choices=range(2, 11))
    parser.add_argument("--runs", nargs="+", default=list(ROWS), choices=ROWS)
    parser.add_argument("--home", type=Path, help="a home in which to keep the runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SURG_HOME"] = str(options.home or Path(folder, "home"))
        if "instruments" not in dataset_names():
            import_datasets(options.source.absolute(), Path(folder))
        rows = [table_row(name, options.seeds) for name in options.runs]
    print(f"| Run | {' | '.join(COLUMNS)} |", "|---" * (len(COLUMNS) + 1) + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
