"""Compares `surg sweep segment` and its ensemble with `surg run segment`, each from an empty cache.

    python -m benchmarks.best_model $SURG_TEST_DATA/endoscapes --timeout 900 --seeds 0 1 2

With `--nested`, the test videos are left out, and a fifth of the others takes their place. Use that
while developing, so that the test split is scored only once.
"""

import argparse
import io
import json
import os
import tempfile
from pathlib import Path

from benchmarks.foundation_table import import_datasets
from benchmarks.measure import measure
from surg.data.splits.cross_validation import splits_in_fold
from surg.data.store.catalog import LabelledFrame, open_dataset, write_dataset

OUTER_FOLDS = 5


def write_nested(name, outer_fold):
    """Store a dataset whose test split is one fold of the train and validation videos."""
    dataset = open_dataset(name)
    stored = dataset.splits()
    outer = splits_in_fold(dataset, stored, outer_fold % OUTER_FOLDS, OUTER_FOLDS)
    inner = splits_in_fold(dataset, stored, (outer_fold + 1) % OUTER_FOLDS, OUTER_FOLDS)
    frames = []
    for row, video in enumerate(dataset.index["video"].to_pylist()):
        if stored[row] != "test":
            split = "test" if outer[row] == "val" else inner[row]
            mask = io.BytesIO()
            dataset.mask(row).save(mask, "PNG")
            image, _corner = dataset.encoded(row)
            frame = LabelledFrame(
                name=str(row),
                video=video,
                source=name,
                split=split,
                image=image,
                mask=mask.getvalue(),
            )
            frames.append(frame)
    write_dataset("nested", dataset.classes, frames)
    return "nested"


def compare(options, seed, folder):
    """Run the sweep in an empty home, and then the plain run. Return their scores and times."""
    os.environ["SURG_HOME"] = str(folder / "home")
    import_datasets(options.source.absolute(), folder)
    data = write_nested(options.data, seed) if options.nested else options.data
    common = ["segment", "--data", data, "--seed", seed, "--json"]
    sweep = measure("surg", "sweep", *common, "--name", "best", "--timeout", options.timeout)
    promotion = measure("surg", "promote", "best", "--json")
    run = measure("surg", "run", *common, "--promote", "plain")
    trials = sweep.json()["trials"]
    return {
        "seed": seed,
        "sweep_seconds": round(sweep.seconds),
        "promotion_seconds": round(promotion.seconds),
        "trials": [[trial["state"], trial["value"], round(trial["seconds"])] for trial in trials],
        "members": promotion.json()["members"],
        "forms": promotion.json()["forms"],
        "test_miou": promotion.json()["metrics"]["test/miou"],
        "plain_test_miou": run.json()["promoted"]["metrics"]["test/miou"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--data", default="instruments", choices=["instruments", "anatomy"])
    parser.add_argument("--timeout", type=float, default=900)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--nested", action="store_true")
    options = parser.parse_args()
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(compare(options, seed, Path(folder))), flush=True)


if __name__ == "__main__":
    main()
