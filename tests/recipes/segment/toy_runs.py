"""Runs the `segment` recipe on the toy dataset, in a fraction of a second."""

from surg.engine.stage import with_ancestors
from surg.pipeline.loading import build_recipe
from surg.pipeline.runner import Runner
from tests.continual.toys import SIZE, store_toy, toy_pixels

FROZEN = {
    "precision": "float32",
    "data.size": SIZE,
    "model.backbone": "test_resnet",
    "model.weights": "random",
    "model.frozen": True,
    "model.decoder": "conv",
    "model.channels": 8,
    "train.batch_size": 2,
    "train.max_updates": 2,
}
FRAME_COUNT = 10  # for training and validation


def toy_dataset(name="toy", changed_rows=()):
    """Store the toy dataset, with other pixels in these frames."""
    images, masks = toy_pixels()
    images[list(changed_rows)] //= 2
    return store_toy(name, images, masks)


def segment_plan(dataset, values=None, until="evaluate"):
    recipe = build_recipe("segment", FROZEN | (values or {}))
    return with_ancestors(recipe.plan(dataset, "float32"), [until])


def run_segment(dataset, values=None, until="evaluate", **runner_options):
    return Runner(**runner_options).run(segment_plan(dataset, values, until))


def interrupt_at(stage, count):
    """Return a progress callback that interrupts this stage after so many frames or updates."""

    def report(label, done, total):
        if (label, done) == (stage, count):
            raise KeyboardInterrupt

    return report
