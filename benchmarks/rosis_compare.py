"""Train RoSIS, its baselines or its prompt ablations for a number of updates, and score them.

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
from surg.recipes.rosis.presets import PRESETS
from surg.recipes.rosis.stages import OUTPUTS_FILE
from surg.rosis.cached_outputs import load_outputs
from surg.rosis.model.combine import mask_probabilities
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
    """Return the recipe of one of `MODELS`, with exactly this many updates."""
    pipeline, section, assignments = "rosis", "train", options.set
    values = MODELS[model] | (extra or {})
    if model == "deeplab":  # offline: every class is in the base step
        pipeline, section, assignments = "surgcss", "base", options.set_deeplab
        values["data.task"] = f"{len(find_dataset(options.data).classes) - 1}-1"
    values |= {f"{section}.min_updates": updates, f"{section}.max_updates": updates}
    _, values = resolve_recipe(
        pipeline,
        preset=options.preset,
        default_preset=default_preset(options.data),
        overrides=parse_assignments(assignments) | values,
    )
    return build_recipe(pipeline, values)


def text_metrics(entries, split):
    """Measure whether name prompts tell a frame's two instruments apart, and reject absent ones."""
    frames = Frames(entries["data"].path(FRAMES_FILE))
    rows = frames.rows(split)
    present = frames.present[rows, 1:]  # frames × instruments
    outputs = load_outputs(entries["predict-name"].path(OUTPUTS_FILE))
    # TP-SIS has a first row for the background. Each row has a single prompt.
    outputs = outputs.map(lambda logits: logits[:, -present.shape[1] :, 0])
    masks = (mask_probabilities(outputs.mask, frames.size) > 0.5).numpy()

    ious_with_named, ious_with_other, both_correct = [], [], []
    for frame_present, truth, frame_masks in zip(present, frames.masks(rows), masks, strict=True):
        if frame_present.sum() != 2:
            continue
        correct = []
        for named, other in permutations(np.flatnonzero(frame_present)):
            mask = frame_masks[named] & (truth != IGNORE)
            ious_with_named.append(percent_iou(mask, truth == named + 1))
            ious_with_other.append(percent_iou(mask, truth == other + 1))
            correct.append(ious_with_named[-1] > ious_with_other[-1])
        both_correct.append(all(correct))
    rejected = (outputs.existence < 0).numpy()[~present]
    metrics = {
        "two_instrument_frames": len(both_correct),
        "masks_swap": 100 * np.mean(both_correct),
        "iou_with_named": np.mean(ious_with_named),
        "iou_with_other": np.mean(ious_with_other),
        "absent_rejected": 100 * rejected.mean(),
    }
    return {f"{split}/text/{name}": float(value) for name, value in metrics.items()}


def percent_iou(mask, target):
    return 100 * (mask & target).sum() / (mask | target).sum()


def deeplab_metrics(recipe, entries, dataset, split):
    """Package a DeepLab model, and return the metrics that text-prompted models report."""
    frames = Frames(entries["data"].path(FRAMES_FILE))
    with tempfile.TemporaryDirectory() as folder:
        recipe.package(entries, dataset, Path(folder))
        segmenter = load_segmenter(Path(folder))
        native = native_metrics(segmenter, dataset, frames, split, ignore_progress)
        pooled, _counts = recipe.score_packaged(segmenter, entries, dataset, split)
    return {name.removeprefix("native/"): value for name, value in native.items()} | pooled


def train_and_score(model, updates, options, extra):
    """Return one line of the output. `extra` holds further settings, such as the seed."""
    torch.set_num_threads(max(1, torch.get_num_threads() // options.processes))
    dataset = find_dataset(options.data)
    runner = Runner()
    precision = best_precision(default_device())

    def run(overrides):
        recipe = recipe_for(model, options, updates, extra | overrides)
        return recipe, runner.run(recipe.plan(dataset, precision)).entries

    recipe, entries = run({})
    metrics = {}
    for split in ["val", "test"] if options.test else ["val"]:
        if model == "deeplab":
            metrics |= deeplab_metrics(recipe, entries, dataset, split)
            continue
        _, entries = run({"evaluate.split": split})
        metrics |= entries["evaluate"].metrics | text_metrics(entries, split)
        if "predict-location" in entries:
            _, one_pass = run({"evaluate.split": split, "combine.refine": False})
            for name, value in one_pass["evaluate"].metrics.items():
                metrics[f"one_pass/{name}"] = value
    return {"model": model, "updates": updates, **extra, "metrics": metrics}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="+", metavar="MODEL:UPDATES[:SEED,...]")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--test", action="store_true", help="Score the test split too.")
    add_recipe_options(parser)
    options = parser.parse_args()
    with ProcessPoolExecutor(options.processes, get_context("spawn")) as pool:
        jobs = []
        for run in options.runs:
            model, updates, *seeds = run.split(":")
            for seed in seeds[0].split(",") if seeds else [0]:
                extra = {"seed": int(seed)}
                jobs.append(pool.submit(train_and_score, model, int(updates), options, extra))
        for job in as_completed(jobs):
            print(json.dumps(job.result()), flush=True)


if __name__ == "__main__":
    main()
