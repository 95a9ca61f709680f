"""The `memory` stage, and the `replay` control that spends the same bytes on whole frames."""

from functools import lru_cache, partial
from typing import Literal

import numpy as np
import torch
from safetensors.torch import load_file

from surg.continual.protocol import Step
from surg.data.store.frames import Pixels
from surg.data.store.overlay import overlay, sheet
from surg.models.deeplab import best_channels
from surg.models.weights import save_weights
from surg.pipeline.stage import Stage, StageJob
from surg.rebalance.memory import CutoutSettings, class_shares, collect_cutouts
from surg.rebalance.replay import PseudoLabeller, collect_frames
from surg.recipes.decode import load_frames
from surg.recipes.surgcss.inpaint import BACKGROUNDS_FILE, SHEET_COLUMNS
from surg.recipes.surgcss.parents import fresh_model
from surg.settings import Settings
from surg.training.device import exact_inference

CUTOUTS_FILE = "cutouts.safetensors"  # its facts are the class shares
LABELLER_ROLE = "labeller-"


class Memory(Stage):
    version = 2

    steps: tuple[Step, ...]
    settings: CutoutSettings
    seed: int

    def run(self, job: StageJob) -> None:
        frames = load_frames(job)
        cutouts = collect_cutouts(frames, self.steps, self.settings, self.seed)
        save_weights(job.folder / CUTOUTS_FILE, cutouts.tensors(), class_shares(frames, self.steps))
        _, firsts = np.unique(cutouts.class_ids.numpy(), return_index=True)
        job.show("cutouts", sheet([cutouts.pixels[firsts, ..., :3].numpy()]))


class ReplaySettings(Settings):
    enabled: bool = False
    """The control: rebalance on stored frames, with the bytes and updates that blending gets."""
    pseudo_labels: Literal["none", "teacher", "final"] = "teacher"
    """Who labels the classes hidden in a stored frame: its step's teacher, or the last model."""


class Replay(Stage):
    """A parent `labeller-N` pseudo-labels the frames that step N collects."""

    version = 1

    steps: tuple[Step, ...]
    seed: int

    def run(self, job: StageJob) -> None:
        files = {"memory": CUTOUTS_FILE, "backgrounds": BACKGROUNDS_FILE}
        budget = sum(
            tensor.nbytes
            for role, name in files.items()
            for tensor in load_file(job.parents[role].path(name)).values()
        )
        stored = collect_frames(load_frames(job), self.steps, budget, self.seed, self._guess(job))
        save_weights(job.folder / BACKGROUNDS_FILE, vars(stored))
        assert stored.labels is not None
        shown = (part[:SHEET_COLUMNS].numpy() for part in (stored.pixels, stored.labels))
        job.show("frames", sheet([overlay(*shown)]))

    def _guess(self, job: StageJob) -> PseudoLabeller:
        class_ids = np.array(self.steps[-1].channels, np.uint8)
        load = lru_cache(maxsize=1)(partial(fresh_model, job))

        def guess(number: int, image: Pixels) -> Pixels:
            if (role := f"{LABELLER_ROLE}{number}") not in job.parents:
                return np.zeros(image.shape[:2], np.uint8)
            model = load(role)
            with exact_inference():
                output = model(torch.from_numpy(image[None]).to(job.workspace.device))
            guessed: Pixels = best_channels(output.coarse_logits, output.size)[0].cpu().numpy()
            return class_ids[guessed]

        return guess
