"""Teach a promoted model the clipper, after its training frames and the cache are gone.

    python -m benchmarks.new_instrument ENDOSCAPES_FOLDER WORK_FOLDER [--part learn|teach]

`learn` trains grasper and hook, promotes, and deletes. `teach` imports frames that label the
clipper alone, teaches with the default recipe, and promotes. An evaluation set is kept: the
validation and test videos, with all three instruments. The instrument types are model-labelled.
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
from surg.search.define import define_sweep
from surg.search.record import drive_sweep
from surg.search.space import Space
from surg.search.winner import promote_sweep
from surg.training.device import best_precision

IDS = {"grasper": 1, "hook": 2, "clipper": 3}
OLD = ["grasper", "hook"]


def import_part(source: Path, work: Path, name: str, classes: list[str], splits: set[str]) -> None:
    """Every other instrument becomes background, as it is to someone who labels only these."""
    (folder := work / name).mkdir(exist_ok=True)
    table = np.zeros(IGNORE + 1, np.uint8)
    table[[IDS[each] for each in classes] + [IGNORE]] = [*range(1, len(classes) + 1), IGNORE]
    lines = [["image", "mask", "video", "split"]]
    with (source / "frames.csv").open(encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            mask = table[np.asarray(Image.open(source / row["mask"]))]
            if row["split"] in splits and (len(classes) > 1 or (mask == 1).any()):
                Image.fromarray(mask).save(path := folder / Path(row["mask"]).name)
                lines.append([source / row["image"], path.name, row["video"], row["split"]])
    names = [["id", "name"], *enumerate(["background", *classes])]
    for file_name, rows in (("frames.csv", lines), ("classes.csv", names)):
        with (folder / file_name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
    import_dataset([folder / "frames.csv"], name)
    shutil.rmtree(folder)


def train_and_promote(name: str, data: str, values: dict) -> dict[str, float]:
    """A sweep of one trial, the recipe's defaults, in this process."""
    started, definition = time.perf_counter(), define_sweep(Space(), data, "small", values)
    with Progress() as progress, drive_sweep(name, definition) as record:
        runner = Runner(report=progress)
        task = Task(
            number=record.begin({}).number,
            pipeline=definition.pipeline,
            values=definition.values,
            dataset_id=definition.dataset_id,
            metric="val/miou",
            precision=best_precision(runner.workspace.device),
        )
        if (outcome := run_task(runner, task)).error:
            raise SystemExit(outcome.traceback)
        record.end(task.number, outcome)
    metrics = outcome.metrics | promote_sweep(name).metrics
    return metrics | {"seconds": time.perf_counter() - started}


def learn(source: Path, work: Path) -> None:
    import_dataset([source / "frames.csv"], "old")
    import_part(source, work, "kept", list(IDS), {"val", "test"})
    # Classes that the order leaves out count as background.
    metrics = train_and_promote("deployed", "old", {"data.task": "2-1", "data.class_order": OLD})
    (work / "deployed.json").write_text(json.dumps(metrics, indent=2))
    remove_dataset("old", force=True)
    shutil.rmtree(work / "home" / "cache")


def teach(source: Path, work: Path) -> None:
    import_part(source, work, "clipper", ["clipper"], {"train", "val"})
    with Progress() as progress:
        data, values = prepare_teaching("models:/deployed@champion", "clipper", "kept", progress)
    after = train_and_promote("taught", data, values)
    (work / "taught.json").write_text(json.dumps(after, indent=2))
    before = json.loads((work / "deployed.json").read_text())
    print("| split | class | IoU before | IoU after | kept |\n|---|---|---|---|---|")
    for split in ("val", "test"):
        for name in IDS:
            was, now = before.get(f"{split}/iou/{name}"), after[f"{split}/iou/{name}"]
            cells = (
                (f"{was:.1f}", f"{now:.1f}", f"{now / was:.0%}")
                if was
                else ("-", f"{now:.1f}", "-")
            )
            print(f"| {split} | {name} | {' | '.join(cells)} |")
    print(f"Old classes before rebalancing, val: {after['val/miou_old_before_rebalance']:.1f}")
    print(f"Learning took {before['seconds']:.0f} s, and teaching {after['seconds']:.0f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--part", choices=["learn", "teach"])
    arguments = parser.parse_args()
    (work := arguments.work.resolve()).mkdir(parents=True, exist_ok=True)
    os.environ["SURG_HOME"] = str(work / "home")
    for name in ("MLFLOW_TRACKING_URI", "SURG_STORAGE"):
        os.environ.pop(name, None)
    for part in (learn, teach):
        if arguments.part in (None, part.__name__):
            part(arguments.source.resolve(), work)


if __name__ == "__main__":
    main()
