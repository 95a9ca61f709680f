"""How fast text-prompted models train and answer, on this machine's device.

    python -m benchmarks.rosis_speed updates --data endoscapes rosis lavt refsegformer deeplab
    python -m benchmarks.rosis_speed updates --preset paper --set model.weights=random rosis
    OMP_NUM_THREADS=1 python -m benchmarks.rosis_speed prompting --data endoscapes

`updates` times the models of rosis_compare.py. `prompting` times all-class inference against one
forward pass per prompt.
"""

import argparse
import copy
import json
import tempfile
import time
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch

from benchmarks.rosis_compare import add_recipe_options, recipe_for
from surg.data.phantom import find_dataset
from surg.data.store.frames import Frames
from surg.engine.cache import StageCache
from surg.pipeline.runner import Runner
from surg.recipes.decode import FRAMES_FILE
from surg.rosis.model.layers import FastLinear
from surg.rosis.model.text import tokenise
from surg.training.device import best_precision, default_device, exact_inference

WARM_UP_UPDATES = 5
DEVICE = default_device()


class Enough(Exception):
    """Ends a training that has been timed."""


def time_updates(model, options):
    total, moments = WARM_UP_UPDATES + options.updates, {}

    def note(label, done, _):
        if label in ("train", "base"):
            moments[done] = time.perf_counter()
            if done == total:
                raise Enough

    recipe = recipe_for(model, options, total)
    plan = recipe.plan(find_dataset(options.data), best_precision(DEVICE))
    with tempfile.TemporaryDirectory() as cache, suppress(Enough):
        Runner(StageCache(Path(cache)), report=note).run(plan)
    counts = [done for done in moments if done >= WARM_UP_UPDATES]
    seconds = np.diff([moments[done] for done in counts]) / np.diff(counts)
    frames = (recipe.base if model == "deeplab" else recipe.train).batch_size
    # The lower quartile, since other programs can only slow an update down.
    quartile, median = np.quantile(seconds, [0.25, 0.5])
    return {"seconds_per_update": quartile, "median": median, "frames_per_second": frames / median}


def timed(work, clock=time.perf_counter):
    started = clock()
    result = work()
    return clock() - started, result


def planned(options):
    recipe = recipe_for("rosis", options, options.updates)
    return recipe.plan(find_dataset(options.data), best_precision(DEVICE))


def time_prompting(options):
    """The time does not depend on the weights' values, so the model is left untrained."""
    data, train, *_ = planned(options)
    frames = Frames(Runner().run([data]).entries["data"].path(FRAMES_FILE))
    images = torch.from_numpy(frames.images(frames.rows("val")[: options.frames]))
    prompter, _ = train.stage.prepare(frames)
    texts = [text for of_kind in train.stage.texts.values() for text in of_kind.flat()]
    prompter.network.to(DEVICE).eval()
    stock = copy.deepcopy(prompter.network)  # with torch's own linear layers
    for layer in stock.modules():
        if isinstance(layer, FastLinear):
            layer.__class__ = torch.nn.Linear

    def one_by_one(network):
        masks = []
        with exact_inference():
            for image, text in product(images.to(DEVICE), texts):
                tokens, real = (x[None].to(DEVICE) for x in tokenise(prompter.tokenizer, [text]))
                masks.append(network(image[None], tokens, real).mask.cpu())
        return torch.cat(masks).flatten(0, 1)

    def shared():
        return prompter.ask_all(prompter.look(images), prompter.read(texts)).mask.flatten(0, 1)

    arms = partial(one_by_one, stock), shared, partial(one_by_one, prompter.network)
    # One thread's CPU time is its wall time on an idle machine, and other programs leave it alone.
    alone_on_a_core = DEVICE.type == "cpu" and torch.get_num_threads() == 1
    clock = time.process_time if alone_on_a_core else time.perf_counter
    rounds = [[timed(arm, clock) for arm in arms] for _ in range(3)]
    plain, fast, alone = (min(seconds for seconds, _ in arm) for arm in zip(*rounds, strict=True))
    expected, found = (masks.float().sigmoid() for _, masks in rounds[0][:2])
    return {
        "prompts_per_frame": len(texts),
        "seconds_per_frame_one_by_one": plain / len(images),
        "seconds_per_frame_shared": fast / len(images),
        "speed_up": plain / fast,
        "speed_up_with_equal_kernels": alone / fast,
        "largest_difference_in_probability": float((expected - found).abs().max()),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["updates", "prompting"])
    parser.add_argument("models", nargs="*", default=["rosis"])
    parser.add_argument("--updates", type=int, default=20)
    parser.add_argument("--frames", type=int, default=1)
    add_recipe_options(parser)
    options = parser.parse_intermixed_args()
    if options.what == "prompting":
        print(json.dumps(time_prompting(options), indent=2))
        return
    for model in options.models:
        print(json.dumps({"model": model} | time_updates(model, options)), flush=True)


if __name__ == "__main__":
    main()
