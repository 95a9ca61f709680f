"""Compare training speed with a plain float32 loop that reads files with a tuned DataLoader.

    python -m benchmarks.training_speed --preset small      # on this machine's device

Both loops train the same model (channels last, random weights) with the same losses and batches,
on generated 854×480 JPEG frames. Warm-up updates are not timed. It needs no Ray or MLflow.
"""

import argparse
import copy
import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import torch
from PIL import Image
from torch.utils.data import DataLoader

from surg.data.phantom import make_phantom
from surg.data.store.catalog import LabelledFrame, write_dataset
from surg.data.store.frames import Frames, resize_image, resize_mask
from surg.pipeline.loading import build_recipe, resolve_recipe
from surg.pipeline.runner import Runner
from surg.training import loop
from surg.training.device import best_precision, default_device

FILE_SIZE = (854, 480)
WARM_UP_UPDATES = 5
LOSS_TOLERANCE = 0.05  # relative: our loop may round to bfloat16
# These keep the stages before the timed one short.
QUICK_SETTINGS = {"model.weights": "random", "base.max_updates": 1, "base.keep": "last"}
QUICK_SETTINGS |= {
    "incremental.keep": "last",
    "inpaint.source": "crop",
    "inpaint.ldm.pretrained": None,
}
INPAINTING_SETTINGS = {
    "incremental.max_updates": 1,
    "inpaint.source": "ldm",
    "inpaint.ldm.vae.max_updates": 1,
}
# Name → the pipeline, its settings, and the class and label of the learner to time.
TRAINERS = {
    "base": ("surgcss", QUICK_SETTINGS, "StepLearner base"),
    "mib": ("surgcss", QUICK_SETTINGS | {"incremental.method": "mib"}, "StepLearner incremental-1"),
    "plop": (
        "surgcss",
        QUICK_SETTINGS | {"incremental.method": "plop"},
        "StepLearner incremental-1",
    ),
    "rosis": ("rosis", {"model.weights": "random", "model.bert": "random"}, "PromptLearner"),
    "inpainting": ("surgcss", QUICK_SETTINGS | INPAINTING_SETTINGS, "HoleLearner"),
}


class TimingDoneError(Exception):
    """Ends the pipeline, once its trainer has been timed."""


def write_frames(folder, videos):
    """Write phantom frames as image files, and return a dataset of the same frames."""
    small = make_phantom("small", {"train": videos, "val": 1})
    frames = []
    for row, split in enumerate(small.splits()):
        image, mask = folder / f"{row}.jpg", folder / f"{row}.png"
        small.image(row).resize(FILE_SIZE, Image.Resampling.BICUBIC).save(image, quality=92)
        small.mask(row).resize(FILE_SIZE, Image.Resampling.NEAREST).save(mask)
        names = {"name": str(row), "video": small.index["video"][row].as_py(), "source": "files"}
        frames.append(
            LabelledFrame(**names, split=split, image=image.read_bytes(), mask=mask.read_bytes())
        )
    return write_dataset("timed", small.classes, frames, default_task="5-1")


def synchronized_time(device):
    """Wait for the GPU, if there is one, and return the time."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def time_ours(train, learner, schedule, context, updates):
    """Return our loop's seconds per update, mean loss and peak memory in GB."""
    times, resident = [], []

    def report(label, done, total):
        times.append((done, synchronized_time(context.device)))
        resident.append(psutil.Process().memory_info().rss)

    fixed_length = schedule.model_copy(update={"min_updates": updates, "max_updates": updates})
    curves = train(learner, fixed_length, replace(context, report=report)).curves
    first, started = next((done, at) for done, at in times if done >= WARM_UP_UPDATES)
    last, ended = times[-1]
    loss = np.mean([loss for _, loss in curves["loss"]])
    return (ended - started) / (last - first), loss, max(resident) / 1e9


class BatchDataset:
    """The batches that our loop would sample, for a DataLoader."""

    def __init__(self, learner, schedule, context, updates):
        self.sample_batch = partial(loop._sample_batch, learner, schedule, context)
        self.updates = updates

    def __len__(self):
        return self.updates

    def __getitem__(self, update):
        return self.sample_batch(update)


def time_plain(learner, schedule, context, updates, folder):
    """Return the plain loop's seconds per update and mean loss."""
    device = context.device
    on_gpu = device.type == "cuda"
    groups = [
        {
            "params": weights,
            "scale": group.lr_scale,
            "weight_decay": schedule.weight_decay * group.weight_decay,
        }
        for group in learner.parameter_groups()
        if (weights := [weight for weight in group.parameters if weight.requires_grad])
    ]
    sgd = schedule.optimizer == "sgd"
    optimizer = torch.optim.SGD(groups, 0, 0.9, nesterov=True) if sgd else torch.optim.AdamW(groups)

    def read(suffix, resize):
        return lambda frames, rows: np.stack(
            [resize(Image.open(folder / f"{row}.{suffix}"), frames.size) for row in rows]
        )

    readers = {"images": read("jpg", resize_image), "masks": read("png", resize_mask)}
    batches = BatchDataset(learner, schedule, replace(context, device=torch.device("cpu")), updates)
    # On a CPU, more loader processes would only take cores from the training.
    loader_count = min(12, os.cpu_count() - 1) if on_gpu else 1
    loader = DataLoader(
        batches,
        batch_size=None,
        num_workers=loader_count,
        pin_memory=on_gpu,
        prefetch_factor=4,
        multiprocessing_context="fork",  # the loaders must inherit the patched `Frames`
    )
    losses = []
    learner.train()
    with patch.multiple(Frames, **readers), torch.backends.cudnn.flags(True, benchmark=True):
        for update, batch in enumerate(loader):
            if update == WARM_UP_UPDATES:
                started = synchronized_time(device)
            for group in optimizer.param_groups:
                group["lr"] = schedule.learning_rate(update, updates) * group["scale"]
            optimizer.zero_grad()
            moved = {name: value.to(device, non_blocking=True) for name, value in batch.items()}
            loss = sum(learner.losses(moved).values())
            loss.backward()
            learner.after_backward()
            optimizer.step()
            losses.append(loss.detach())
    seconds = synchronized_time(device) - started
    return seconds / (updates - WARM_UP_UPDATES), float(torch.stack(losses).mean())


def compare(name, preset, dataset, folder, updates):
    """Run a pipeline up to the trainer, time both loops there, and return the figures."""
    pipeline, values, target = TRAINERS[name]
    _, resolved = resolve_recipe(pipeline, preset=preset, default_preset="", overrides=values)
    precision = best_precision(default_device())
    train = loop._train
    row = {"trainer": name}

    def intercept(learner, schedule, context):
        if not f"{type(learner).__name__} {context.label}".startswith(target):
            return train(learner, schedule, context)
        context = replace(context, checkpoint=None)
        initial_state = copy.deepcopy(learner.state_dict())
        ours, row["loss"], row["peak_gb"] = time_ours(train, learner, schedule, context, updates)
        learner.load_state_dict(initial_state)
        learner.zero_grad()
        plain, row["plain_loss"] = time_plain(learner, schedule, context, updates, folder)
        rates = {"frames_per_s": schedule.batch_size / ours, "plain": schedule.batch_size / plain}
        row.update(rates, ratio=plain / ours, batch=schedule.batch_size)
        raise TimingDoneError

    with patch.object(loop, "_train", intercept), suppress(TimingDoneError):
        Runner().run(build_recipe(pipeline, resolved).plan(dataset, precision))
    return row


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="small")
    parser.add_argument("--trainers", nargs="+", default=list(TRAINERS), choices=TRAINERS)
    parser.add_argument("--updates", type=int, default=100 if torch.cuda.is_available() else 20)
    parser.add_argument("--videos", type=int, default=12, help="of 12 frames each")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as home:
        os.environ["SURG_HOME"] = home
        dataset = write_frames(Path(home), options.videos)
        for name in sorted(options.trainers, key=list(TRAINERS).index):
            row = compare(name, options.preset, dataset, Path(home), options.updates)
            print(json.dumps(row), flush=True)
            if abs(row["loss"] / row["plain_loss"] - 1) > LOSS_TOLERANCE:
                sys.exit(f"The losses differ: {row}")


if __name__ == "__main__":
    main()
