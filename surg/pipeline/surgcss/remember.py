"""The `memory` stage."""

import numpy as np

from surg.continual.protocol import Step
from surg.data.overlay import sheet
from surg.pipeline.decode import frames_of
from surg.pipeline.stage import Job, Stage
from surg.rebalance.memory import CutoutSettings, collect_cutouts
from surg.training.weights import save_weights

CUTOUTS_FILE = "cutouts.safetensors"


class Memory(Stage):
    version = 1

    steps: tuple[Step, ...]
    settings: CutoutSettings
    seed: int

    def run(self, job: Job) -> None:
        cutouts = collect_cutouts(frames_of(job), self.steps, self.settings, self.seed)
        save_weights(job.folder / CUTOUTS_FILE, cutouts.tensors())
        _, firsts = np.unique(cutouts.class_ids.numpy(), return_index=True)
        job.show("cutouts", sheet([cutouts.pixels[firsts, ..., :3].numpy()]))
