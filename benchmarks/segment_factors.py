"""Measures which settings of `segment` matter, by changing a few at a time. It needs a GPU's speed.

    python -m benchmarks.segment_factors DATASET --processes 14 --out predictions

Each score is the mIoU of the pooled out-of-fold predictions, without post-processing. With `--out`,
it keeps those predictions, for trying ensembles. The test split is never scored.
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.numpy import load_file

from surg.data.phantom import find_dataset
from surg.engine.dotted_keys import parse_assignments
from surg.metrics.confusion import class_iou
from surg.metrics.counts import COUNTS_FILE
from surg.pipeline.loading import build_recipe, resolve_recipe
from surg.pipeline.runner import Runner
from surg.pipeline.stage import StageJob
from surg.recipes.decode import load_frames
from surg.recipes.parents import cached_feature_predictor, load_parent_head
from surg.training.device import best_precision

FOLDS = 4
KEPT_SIZE = (84, 147)
KEPT_LEVELS = 31  # of a probability
AUGMENT = "train.flip=true train.warp=0.25 train.colour=0.3"
FINE_TUNE = f"model.frozen=false {AUGMENT} train.optimizer=adamw train.lr=0.002 model.dropout=0"
REGISTERS = "model.backbone=vit_small_patch14_reg4_dinov2.lvd142m"
VARIANTS = [  # each is a preset, and its changes
    "foundation",
    "foundation train.flip=true",
    "foundation train.warp=0.25",
    f"foundation {REGISTERS}",
    "foundation seed=10",
    "foundation train.sampling=balanced",
    "foundation train.max_updates=200",
    "foundation train.lr=0.003",
    "foundation train.lr=0.03",
    "foundation model.dropout=0.6",
    "foundation model.dropout=0",
    "foundation model.decoder=mlp",
    "foundation model.channels=128",
    f"foundation {FINE_TUNE}",
    "small data.size=[192,336]",
    "foundation data.size=[476,840]",
    "foundation data.size=[224,392]",
    f"foundation {AUGMENT} train.min_updates=1200",
    "foundation train.loss=cross_entropy",
    "foundation train.loss=focal+dice",
    "foundation train.sampling=uniform",
    "foundation train.optimizer=adamw train.lr=0.003",
    "foundation model.decoder=deeplab",
    "foundation train.average=0.99",
    "foundation train.weight_decay=0.1",
    f"foundation {FINE_TUNE} data.size=[224,392]",
    "foundation seed=20",
    f"foundation {REGISTERS} seed=10",
    f"foundation {FINE_TUNE} train.min_updates=1200",
    "small",
    "foundation train.min_updates=1200",
    "small data.size=[320,560] train.min_updates=1500",
]
shared_runner = cache(Runner)


def run_fold(data, variant, fold):
    """Train a variant on one fold. Return its confusion matrix, rows and probabilities."""
    preset, *changes = variant.split()
    overrides = parse_assignments(["postprocess.enabled=false", *changes])
    overrides |= {"cv_fold": (fold, FOLDS), "seed": overrides.get("seed", 0) + fold}
    resolved = resolve_recipe("segment", preset=preset, default_preset=None, overrides=overrides)
    runner = shared_runner()
    precision = best_precision(runner.workspace.device)
    plan = build_recipe(*resolved).full_plan(find_dataset(data), precision, diagnose=False)
    entries = runner.run(plan).entries
    confusion = load_file(entries["evaluate"].path(COUNTS_FILE))["confusion"].sum(0)

    parents = plan[-1].parent_entries(entries)
    unused = {"name": "", "folder": None, "checkpoint": None, "report": None}
    job = StageJob(parents=parents, workspace=runner.workspace, **unused)
    predict = cached_feature_predictor(job, load_parent_head(job, "head").eval())
    rows = load_frames(job).rows("val")
    with torch.no_grad():
        logits = torch.cat([predict(batch) for batch in np.array_split(rows, len(rows) // 8)])
    probabilities = F.interpolate(logits, KEPT_SIZE, mode="bilinear").softmax(1)
    return confusion, rows, (probabilities * KEPT_LEVELS).round().byte().cpu().numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--variants", nargs="+", default=VARIANTS)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        runs = [
            [pool.submit(run_fold, options.data, variant, fold) for fold in range(FOLDS)]
            for variant in options.variants
        ]
        for number, (variant, folds) in enumerate(zip(options.variants, runs, strict=True)):
            if error := next(filter(None, (fold.exception() for fold in folds)), None):
                print(json.dumps({"variant": variant, "error": repr(error)}), flush=True)
                continue
            confusions, rows, probabilities = zip(*(fold.result() for fold in folds), strict=True)
            ious = class_iou(sum(confusions))
            scores = {"miou": ious.mean().round(1), "classes": ious.round(1).tolist()}
            print(json.dumps({"number": number, "variant": variant} | scores), flush=True)
            if options.out:
                np.savez_compressed(
                    options.out / f"{number}.npz",
                    rows=np.concatenate(rows),
                    probabilities=np.concatenate(probabilities),
                )


if __name__ == "__main__":
    main()
