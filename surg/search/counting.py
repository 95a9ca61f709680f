"""Taking a finished trial's per-video counts out of the cache, for the sweep's record to keep."""

from safetensors.numpy import load_file

from surg.data.store import Dataset
from surg.metrics.counts import COUNTS_FILE, VideoCounts
from surg.pipeline.entry import DamagedEntryError
from surg.pipeline.recipe import Recipe
from surg.pipeline.runner import Runner, Walk
from surg.pipeline.stage import Plan


def packed_counts(recipe: Recipe, dataset: Dataset, plan: Plan, runner: Runner, walk: Walk) -> str:
    try:
        path = walk.entries["evaluate"].path(COUNTS_FILE)
    except DamagedEntryError as error:  # no later stage reads it, so the runner has not noticed
        runner.cache.discard(error.entry)
        runner.advance(plan, walk)
        path = walk.entries["evaluate"].path(COUNTS_FILE)
    return VideoCounts.of(load_file(path), dataset.classes, *recipe.old_and_new(dataset)).pack()
