"""RoSIS, its baselines and its prompt ablation, each trained for a given number of updates.

    python -m benchmarks.rosis_compare --data endoscapes rosis:1000 lavt:1000 deeplab:5000 --test

rosis_speed.py gives the seconds per update that turn a time budget into a number of updates.
A line of JSON is printed for each model and seed.
"""

import argparse
import json
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from itertools import permutations
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from surg.data.phantom import default_preset, find_dataset
from surg.data.store.dataset import IGNORE
from surg.data.store.frames import Frames
from surg.engine.dotted_keys import parse_assignments
from surg.inference.loader import load_segmenter
from surg.inference.native_scores import native_metrics
from surg.pipeline.loading import build_recipe, resolve_recipe
from surg.pipeline.runner import Runner
from surg.progress import ignore_progress
from surg.recipes.decode import FRAMES_FILE
from surg.recipes.rosis.predict import ANSWERS_FILE
from surg.recipes.rosis.presets import PRESETS
from surg.rosis.model.combine import probabilities
from surg.training.device import best_precision, default_device

MODELS = {
    "rosis": {},
    "lavt": PRESETS["small-lavt"],
    "tpsis": {"model.family": "tpsis"},
    "refsegformer": {"model.family": "refsegformer"},
    "rosis-name": {"train.kinds": ["name"]},
    "rosis-name-location": {"train.kinds": ["name", "location"]},
    "deeplab": {"rebalance.enabled": False},
}


def add_recipe_options(parser):
    parser.add_argument("--data", default="phantom")
    parser.add_argument("--preset")
    parser.add_argument("--set", action="append", default=[], help="For text-prompted models.")
    parser.add_argument("--set-deeplab", action="append", default=[])


def recipe_for(model, options, updates, extra=None):
    pipeline, section, given = "rosis", "train", options.set
    values = MODELS[model] | (extra or {})
    if model == "deeplab":  # offline: every class is in the base step
        pipeline, section, given = "surgcss", "base", options.set_deeplab
        values["data.task"] = f"{len(find_dataset(options.data).classes) - 1}-1"
    values |= {f"{section}.min_updates": updates, f"{section}.max_updates": updates}
    _, values = resolve_recipe(
        pipeline,
        preset=options.preset,
        default_preset=default_preset(options.data),
        overrides=parse_assignments(given) | values,
    )
    return build_recipe(pipeline, values)


def text_use(entries, split):
    """Whether name prompts tell apart the instruments of a frame, and reject absent ones."""
    frames = Frames(entries["data"].path(FRAMES_FILE))
    rows, answers = frames.rows(split), load_file(entries["predict-name"].path(ANSWERS_FILE))
    masks = (probabilities(answers["mask"][..., 0, :, :], frames.size) > 0.5).numpy()
    present, own, other, swapped = frames.present[rows, 1:], [], [], []
    for shown, truth, asked in zip(present, frames.masks(rows), masks, strict=True):
        if shown.sum() == 2:
            both = []
            for first, second in permutations(np.flatnonzero(shown)):
                mask = asked[first] & (truth != IGNORE)
                for scores, target in ((own, truth == first + 1), (other, truth == second + 1)):
                    scores.append(100 * (mask & target).sum() / (mask | target).sum())
                both.append(own[-1] > other[-1])
            swapped.append(all(both))
    rejected = (answers["existence"][..., 0] < 0).numpy()[~present]
    figures = {
        "two_instrument_frames": len(swapped),
        "masks_swap": 100 * np.mean(swapped),
        "iou_with_named": np.mean(own),
        "iou_with_other": np.mean(other),
        "absent_rejected": 100 * rejected.mean(),
    }
    return {f"{split}/text/{name}": float(value) for name, value in figures.items()}


def measure(model, updates, options, extra):
    torch.set_num_threads(max(1, torch.get_num_threads() // options.processes))
    dataset, runner = find_dataset(options.data), Runner()
    precision, metrics = best_precision(default_device()), {}

    def run(more):
        recipe = recipe_for(model, options, updates, extra | more)
        return recipe, runner.run(recipe.plan(dataset, precision)).entries

    recipe, entries = run({})
    for split in ["val", "test"] if options.test else ["val"]:
        if model == "deeplab":
            with tempfile.TemporaryDirectory() as folder:
                recipe.package(entries, dataset, Path(folder))
                segmenter = load_segmenter(Path(folder))
                frames = Frames(entries["data"].path(FRAMES_FILE))
                native = native_metrics(segmenter, dataset, frames, split, ignore_progress)
                metrics |= {name.removeprefix("native/"): x for name, x in native.items()}
                metrics |= recipe.score_packaged(segmenter, entries, dataset, split)[0]
            continue
        _, entries = run({"evaluate.split": split})
        metrics |= entries["evaluate"].metrics | text_use(entries, split)
        if "predict-location" in entries:
            _, once = run({"evaluate.split": split, "combine.refine": False})
            metrics |= {f"one_pass/{name}": x for name, x in once["evaluate"].metrics.items()}
    return {"model": model, "updates": updates, **extra, "metrics": metrics}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="+", metavar="MODEL:UPDATES[:SEED,...]")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--test", action="store_true", help="Score the test split too.")
    add_recipe_options(parser)
    options = parser.parse_args()
    with ProcessPoolExecutor(options.processes, get_context("spawn")) as pool:
        jobs = [
            pool.submit(measure, model, int(updates), options, {"seed": int(seed)})
            for model, updates, *seeds in (run.split(":") for run in options.runs)
            for seed in (seeds[0].split(",") if seeds else [0])
        ]
        for job in as_completed(jobs):
            print(json.dumps(job.result()), flush=True)


if __name__ == "__main__":
    main()
