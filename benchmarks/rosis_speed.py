"""Time the training and the inference of text-prompted models, on the default device.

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
from surg.models.cpu_ops import OneDNNLinear
from surg.pipeline.runner import Runner
from surg.recipes.decode import FRAMES_FILE
from surg.rosis.model.text import tokenise_batch
from surg.training.device import best_precision, default_device, float32_inference

WARM_UP_UPDATES = 5
ROUNDS = 3
DEVICE = default_device()


class TimingFinished(Exception):
    """Stops a training once its updates have been timed."""


def time_updates(model, options):
    """Return the seconds per training update, and the frames per second."""
    total = WARM_UP_UPDATES + options.updates
    finish_times = {}  # by the number of updates done

    def record_time(label, done, _total):
        if label in ("train", "base"):
            finish_times[done] = time.perf_counter()
            if done == total:
                raise TimingFinished

    recipe = recipe_for(model, options, total)
    plan = recipe.plan(find_dataset(options.data), best_precision(DEVICE))
    with tempfile.TemporaryDirectory() as cache, suppress(TimingFinished):
        Runner(StageCache(Path(cache)), report=record_time).run(plan)
    counts = [done for done in finish_times if done >= WARM_UP_UPDATES]
    seconds = np.diff([finish_times[done] for done in counts]) / np.diff(counts)
    batch_size = (recipe.base if model == "deeplab" else recipe.train).batch_size
    # The lower quartile, since other programs can only slow an update down.
    quartile, median = np.quantile(seconds, [0.25, 0.5])
    return {
        "seconds_per_update": quartile,
        "median": median,
        "frames_per_second": batch_size / median,
    }


def with_torch_linear_layers(network):
    """Return a copy of a network that does not use oneDNN for its linear layers."""
    network = copy.deepcopy(network)
    for layer in network.modules():
        if isinstance(layer, OneDNNLinear):
            layer.__class__ = torch.nn.Linear
    return network


def best_times(functions):
    """Run the functions in turn, several times. Return each one's best time and its result."""
    # One thread's CPU time is its wall time on an idle machine, whatever else is running.
    single_threaded = DEVICE.type == "cpu" and torch.get_num_threads() == 1
    clock = time.process_time if single_threaded else time.perf_counter
    seconds = dict.fromkeys(functions, float("inf"))
    results = {}
    for _ in range(ROUNDS):
        for name, function in functions.items():
            started = clock()
            results[name] = function()
            seconds[name] = min(seconds[name], clock() - started)
    return seconds, results


def time_prompting(options):
    """Time all-class inference. The weights' values do not matter, so the model is untrained."""
    recipe = recipe_for("rosis", options, options.updates)
    data, train, *_ = recipe.plan(find_dataset(options.data), best_precision(DEVICE))
    frames = Frames(Runner().run([data]).entries["data"].path(FRAMES_FILE))
    images = torch.from_numpy(frames.images(frames.rows("val")[: options.frames]))
    predictor, _ = train.stage.build(frames)
    predictor.network.to(DEVICE).eval()
    texts = [text for prompts in train.stage.texts.values() for text in prompts.flat()]

    def one_by_one(network):
        masks = []
        with float32_inference():
            for image, text in product(images.to(DEVICE), texts):
                token_ids, token_mask = tokenise_batch(predictor.tokenizer, [text])
                token_ids, token_mask = token_ids[None].to(DEVICE), token_mask[None].to(DEVICE)
                masks.append(network(image[None], token_ids, token_mask).mask.cpu())
        return torch.cat(masks).flatten(0, 1)

    def batched():
        image_features = predictor.encode_images(images)
        text_features = predictor.encode_text(texts)
        return predictor.predict_all_pairs(image_features, text_features).mask.flatten(0, 1)

    seconds, masks = best_times(
        {
            "one_by_one": partial(one_by_one, with_torch_linear_layers(predictor.network)),
            "batched": batched,
            "one_by_one_onednn": partial(one_by_one, predictor.network),
        }
    )
    difference = masks["one_by_one"].float().sigmoid() - masks["batched"].float().sigmoid()
    return {
        "prompts_per_frame": len(texts),
        "seconds_per_frame_one_by_one": seconds["one_by_one"] / len(images),
        "seconds_per_frame_shared": seconds["batched"] / len(images),
        "speed_up": seconds["one_by_one"] / seconds["batched"],
        "speed_up_with_equal_kernels": seconds["one_by_one_onednn"] / seconds["batched"],
        "largest_difference_in_probability": float(difference.abs().max()),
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
