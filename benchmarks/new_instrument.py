"""Teach a promoted model the clipper, after its training frames and the cache are gone.

    python -m benchmarks.new_instrument ENDOSCAPES_FOLDER WORK_FOLDER [--part learn|teach]

`learn` trains and promotes a model of grasper and hook, and deletes its frames and the cache.
`teach` imports frames that label only the clipper, teaches with the default recipe, and promotes.
The validation and test videos, with all three instruments, are held out for evaluation. The
instrument types are model-labelled.
"""

import argparse
import csv
import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
from PIL import Image

from surg.data.importing import import_dataset
from surg.data.store.catalog import remove_dataset
from surg.data.store.dataset import IGNORE
from surg.execution.task import Task
from surg.execution.worker import run_task
from surg.pipeline.runner import Runner
from surg.progress import Progress
from surg.registry.teaching import prepare_teaching
from surg.search.record import open_as_driver
from surg.search.space import Space
from surg.search.space_loading import define_sweep
from surg.search.trial_promotion import promote_sweep
from surg.training.device import best_precision

CLASS_IDS = {"grasper": 1, "hook": 2, "clipper": 3}
OLD_CLASSES = ["grasper", "hook"]


def import_subset(
    source: Path, work: Path, name: str, classes: list[str], splits: set[str]
) -> None:
    """Import the frames of these splits, with all other instruments as background.

    For a single class, only the frames that show it are imported.
    """
    folder = work / name
    folder.mkdir(exist_ok=True)
    new_ids = np.zeros(IGNORE + 1, np.uint8)
    new_ids[IGNORE] = IGNORE
    for new_id, class_name in enumerate(classes, start=1):
        new_ids[CLASS_IDS[class_name]] = new_id

    lines = [["image", "mask", "video", "split"]]
    with (source / "frames.csv").open(encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            mask = new_ids[np.asarray(Image.open(source / row["mask"]))]
            if row["split"] in splits and (len(classes) > 1 or (mask == 1).any()):
                mask_name = Path(row["mask"]).name
                Image.fromarray(mask).save(folder / mask_name)
                lines.append([source / row["image"], mask_name, row["video"], row["split"]])
    names = [["id", "name"], *enumerate(["background", *classes])]
    for file_name, rows in (("frames.csv", lines), ("classes.csv", names)):
        with (folder / file_name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
    import_dataset([folder / "frames.csv"], name)
    shutil.rmtree(folder)


def train_and_promote(name: str, data: str, values: dict) -> dict[str, float]:
    """Run a sweep of one trial in this process, promote it, and return its metrics."""
    started = time.perf_counter()
    definition = define_sweep(Space(), data, "small", values)
    with Progress() as progress, open_as_driver(name, definition) as record:
        runner = Runner(report=progress)
        task = Task(
            number=record.begin({}).number,
            pipeline=definition.pipeline,
            values=definition.values,
            dataset_id=definition.dataset_id,
            metric="val/miou",
            precision=best_precision(runner.workspace.device),
        )
        outcome = run_task(runner, task)
        if outcome.error:
            raise SystemExit(outcome.traceback)
        record.end(task.number, outcome)
    metrics = outcome.metrics | promote_sweep(name).metrics
    return metrics | {"seconds": time.perf_counter() - started}


def learn(source: Path, work: Path) -> None:
    import_dataset([source / "frames.csv"], "old")
    import_subset(source, work, "held-out", list(CLASS_IDS), {"val", "test"})
    # Classes that the order leaves out count as background.
    metrics = train_and_promote(
        "deployed", "old", {"data.task": "2-1", "data.class_order": OLD_CLASSES}
    )
    (work / "deployed.json").write_text(json.dumps(metrics, indent=2))
    remove_dataset("old", force=True)
    shutil.rmtree(work / "home" / "cache")


def teach(source: Path, work: Path) -> None:
    import_subset(source, work, "clipper", ["clipper"], {"train", "val"})
    with Progress() as progress:
        data, values = prepare_teaching(
            "models:/deployed@champion", "clipper", "held-out", progress
        )
    after = train_and_promote("taught", data, values)
    (work / "taught.json").write_text(json.dumps(after, indent=2))
    before = json.loads((work / "deployed.json").read_text())
    print("| split | class | IoU before | IoU after | retained |\n|---|---|---|---|---|")
    for split in ("val", "test"):
        for name in CLASS_IDS:
            old_iou = before.get(f"{split}/iou/{name}")
            new_iou = after[f"{split}/iou/{name}"]
            old_cell = f"{old_iou:.1f}" if old_iou else "-"
            retained = f"{new_iou / old_iou:.0%}" if old_iou else "-"
            print(f"| {split} | {name} | {old_cell} | {new_iou:.1f} | {retained} |")
    print(f"Old classes before rebalancing, val: {after['val/miou_old_before_rebalance']:.1f}")
    print(f"Learning took {before['seconds']:.0f} s, and teaching {after['seconds']:.0f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--part", choices=["learn", "teach"])
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    os.environ["SURG_HOME"] = str(work / "home")
    for name in ("MLFLOW_TRACKING_URI", "SURG_STORAGE"):
        os.environ.pop(name, None)
    for part in (learn, teach):
        if arguments.part in (None, part.__name__):
            part(arguments.source.resolve(), work)


if __name__ == "__main__":
    main()
