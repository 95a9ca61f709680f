"""A tiny dataset and model, and functions that plan and train incremental steps on them."""

import copy
import io
import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from PIL import Image

from surg.continual.methods import find_method, method_names
from surg.continual.protocol import plan_steps
from surg.continual.schedule import StepSchedule
from surg.continual.trainer import StepLearner, StepResult, train_step
from surg.data.store.catalog import LabelledFrame, write_dataset
from surg.data.store.dataset import IGNORE
from surg.data.store.frames import Frames
from surg.models.build import new_model
from surg.models.network import SegmentationModel
from surg.models.settings import ModelSettings
from surg.pipeline.loading import build_recipe
from surg.pipeline.runner import Runner
from surg.pipeline.workspace import Workspace
from surg.recipes.surgcss.incremental import IncrementalSettings, learning_plan
from surg.recipes.surgcss.recipe import SurgCSS
from surg.training.learner import TrainingContext

CLASSES = ["background", "grasper", "hook", "clipper", "bipolar"]
SIZE = (32, 48)
MODEL = ModelSettings(backbone="test_resnet", weights="random", channels=8, aspp_rates=(1, 2))
SCHEDULE = {"batch_size": 2, "epochs": 0, "min_updates": 3, "decay": "constant", "lr": 0.01}
# The methods that the training loop runs. Ridge has no updates, and tests of its own.
TRAINED_METHODS = [name for name in method_names() if name != "ridge"]
SPLITS = ["train"] * 8 + ["val"] * 2 + ["test"] * 2
COLOURS = np.array([(150, 60, 60), (0, 255, 0), (0, 0, 255), (255, 255, 0), (0, 255, 255)])


def toy_pixels():
    """Return images and masks. Each frame shows two of the four classes, and ignores a corner."""
    rng = np.random.default_rng(0)
    masks = np.zeros((len(SPLITS), *SIZE), np.uint8)
    for number, mask in enumerate(masks):
        mask[4:16, 4 + number : 20 + number] = 1 + 2 * number % 4
        mask[18:28, 24 - number : 44 - number] = 2 + 2 * ((number + number // 4) % 2)
    images = (0.8 * COLOURS[masks] + rng.integers(0, 50, (*masks.shape, 3))).astype(np.uint8)
    masks[:, :3, :3] = IGNORE
    return images, masks


def store_toy(name, images, masks):
    """Store the frames as a dataset, each in a video of its own."""

    def png(pixels):
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "png")
        return buffer.getvalue()

    frames = [
        LabelledFrame(
            name=f"{n}", video=f"v{n}", source="toy", split=split, image=png(image), mask=png(mask)
        )
        for n, (split, image, mask) in enumerate(zip(SPLITS, images, masks, strict=True))
    ]
    return write_dataset(name, CLASSES, frames)


@cache
def untrained(class_count):
    torch.manual_seed(0)
    return new_model(MODEL, None, class_count, (32, 32))


def weights_of(model):
    """Return the whole state dict as one vector."""
    return torch.cat([value.flatten().float() for value in model.state_dict().values()])


def random_images(height, width):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (2, height, width, 3), dtype=torch.uint8, generator=generator)


def toy_plan(method, options=None, task="2-1", base=None, **schedule):
    """Return a method's `base` and `incremental` stages. Keywords set the latter's schedule."""
    incremental = IncrementalSettings(method=method, options=options or {}, **SCHEDULE | schedule)
    base_schedule = StepSchedule(**SCHEDULE | (base or {}))
    steps = plan_steps(CLASSES, task, None)
    return learning_plan(steps, MODEL, base_schedule, incremental, 0, "float32")


@dataclass
class ToyTrainer:
    """Trains a plan's stages in memory, and reuses the results of equal plans."""

    frames: Frames

    def __post_init__(self):
        self._results = {}

    def learner(self, plan, **context) -> StepLearner:
        """Train all but the plan's last stage, and return the learner for that one."""
        stage = plan[-1].stage
        before = self.train(plan[:-1]) if plan[:-1] else None
        previous: SegmentationModel = (
            before.model if before else untrained(len(stage.step.channels))
        )
        method, _ = find_method(stage.method)
        torch.manual_seed(stage.seed)
        return StepLearner(
            previous=copy.deepcopy(previous),
            carried=before.carried if before else {},
            method=method,
            options=method.Config(**stage.options),
            step=stage.step,
            frames=self.frames,
            schedule=stage.schedule,
            context=replace(TrainingContext(seed=stage.seed), **context),
        )

    def train(self, plan) -> StepResult:
        key = tuple(node.stage.model_dump_json() for node in plan)
        if key not in self._results:
            self._results[key] = train_step(self.learner(plan))
        return self._results[key]


def wave(shape, a):
    """Return irregular values that need no random generator. `a` selects the pattern."""
    numbers = torch.arange(math.prod(shape), dtype=torch.float64)
    return (2 * torch.sin(a * numbers**2 / 100 + a)).view(shape)


def toy_recipe(values):
    """Return a recipe that runs in a moment. Rebalancing is off unless `values` set it."""
    tiny = {"data.size": SIZE, "data.task": "2-1", "rebalance.enabled": False}
    tiny |= {f"model.{key}": value for key, value in MODEL}
    for section in ("base", "incremental", "rebalance"):
        tiny |= {f"{section}.batch_size": 2, f"{section}.max_updates": 2}
    return build_recipe("surgcss", SurgCSS.presets["demo"] | tiny | values)


def run_toy(values, dataset=None):
    """Run `toy_recipe` through the stage cache."""
    plan = toy_recipe(values).plan(dataset or store_toy("toy", *toy_pixels()), "float32")
    return Runner(workspace=Workspace(torch.device("cpu"))).run(plan)
