"""The `inpaint` stage."""

from importlib import import_module
from typing import Literal

import numpy as np
import torch
from pydantic import Field

from surg.continual.protocol import Step
from surg.data.frames import Pixels
from surg.data.overlay import sheet
from surg.digests import derive_seed
from surg.pipeline.decode import frames_of
from surg.pipeline.stage import Job, Node, Plan, Stage
from surg.rebalance.scenes import Scenes
from surg.settings import Settings
from surg.training.device import Precision
from surg.training.weights import save_weights

BACKGROUNDS_FILE = "backgrounds.safetensors"
SHEET_COLUMNS = 6


class InpaintSettings(Settings):
    source: Literal["classical", "crop"] = "classical"
    """Where instrument-free backgrounds come from."""
    count: int = Field(50, ge=1, le=10_000)
    """Backgrounds kept, at most one from each frame of the base step."""
    margin: float = Field(0.03, ge=0, le=0.25)
    """Removed around each instrument, as a share of the frame's height."""


class Inpaint(Stage):
    version = 1

    step: Step
    settings: InpaintSettings
    seed: int

    def run(self, job: Job) -> None:
        source = import_module(f"surg.rebalance.backgrounds.{self.settings.source}")
        scenes = Scenes(frames_of(job), self.step, self.settings.margin)
        rng = np.random.default_rng(self.seed)
        save_backgrounds(job, source.make_backgrounds(scenes, self.settings.count, rng))


def save_backgrounds(job: Job, backgrounds: Pixels) -> None:
    save_weights(job.folder / BACKGROUNDS_FILE, {"pixels": torch.from_numpy(backgrounds)})
    job.show("backgrounds", sheet([backgrounds[:SHEET_COLUMNS]]))


def inpaint_plan(step: Step, settings: InpaintSettings, seed: int, precision: Precision) -> Plan:
    """Stages that end with `inpaint`, whose output is BACKGROUNDS_FILE."""
    stage = Inpaint(step=step, settings=settings, seed=derive_seed(seed, "inpaint"))
    return [Node("inpaint", stage, {"data": "data"})]
