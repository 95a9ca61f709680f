"""The `memory` stage, and the `replay` control that spends the same bytes on whole frames."""

from functools import lru_cache, partial
from typing import Literal

import numpy as np
from safetensors.torch import load_file

from surg.continual.protocol import Step
from surg.continual.scoring import full_model_predictor
from surg.data.store.frames import Pixels
from surg.data.store.overlay import overlay, sheet
from surg.models.network import upsampled_argmax
from surg.models.weights import save_weights
from surg.pipeline.stage import Stage, StageJob
from surg.rebalance.memory import CutoutSettings, class_shares, collect_cutouts
from surg.rebalance.replay import PseudoLabeller, collect_frames
from surg.recipes.decode import load_frames
from surg.recipes.features import FEATURES, frozen_encoder
from surg.recipes.parents import load_parent_model
from surg.recipes.surgcss.inpaint import BACKGROUNDS_FILE, SHEET_COLUMNS
from surg.settings import Settings
from surg.training.device import float32_inference

CUTOUTS_FILE = "cutouts.safetensors"  # its metadata holds each class's share of the pixels
LABELLER_ROLE = "labeller-"  # followed by a step's number


class Memory(Stage):
    """Collects instrument cut-outs from each step's training frames."""

    version = 2

    steps: tuple[Step, ...]
    settings: CutoutSettings
    seed: int

    def run(self, job: StageJob) -> None:
        frames = load_frames(job)
        has_features = self.settings.features and FEATURES in job.parents
        stored_maps = frozen_encoder(job).stored_maps if has_features else None
        cutouts = collect_cutouts(frames, self.steps, self.settings, self.seed, stored_maps)
        save_weights(job.folder / CUTOUTS_FILE, cutouts.tensors(), class_shares(frames, self.steps))

        _class_ids, first_of_each_class = np.unique(cutouts.class_ids.numpy(), return_index=True)
        examples = cutouts.unpack(first_of_each_class.tolist()).numpy()
        job.show("cutouts", sheet([examples[..., :3]]))


class ReplaySettings(Settings):
    enabled: bool = False
    """The control: rebalance on stored frames, with the bytes and updates that blending gets."""
    pseudo_labels: Literal["none", "teacher", "final"] = "teacher"
    """Which model labels the unlabelled classes in a stored frame: its step's teacher, or the
    final model."""


class Replay(Stage):
    """Stores whole frames, in as many bytes as the cut-outs and the backgrounds take.

    The parent `labeller-N`, if there is one, pseudo-labels the frames that step N collects.
    """

    version = 1

    steps: tuple[Step, ...]
    seed: int

    def run(self, job: StageJob) -> None:
        budget = 0  # in bytes
        for role, name in (("memory", CUTOUTS_FILE), ("backgrounds", BACKGROUNDS_FILE)):
            tensors = load_file(job.parents[role].path(name))
            budget += sum(tensor.nbytes for tensor in tensors.values())
        labeller = self._pseudo_labeller(job)
        stored = collect_frames(load_frames(job), self.steps, budget, self.seed, labeller)
        save_weights(job.folder / BACKGROUNDS_FILE, vars(stored))

        assert stored.labels is not None
        images = stored.pixels[:SHEET_COLUMNS].numpy()
        labels = stored.labels[:SHEET_COLUMNS].numpy()
        job.show("frames", sheet([overlay(images, labels)]))

    def _pseudo_labeller(self, job: StageJob) -> PseudoLabeller:
        frames = load_frames(job)
        class_id_of_channel = np.array(self.steps[-1].channels, np.uint8)
        load_model = lru_cache(maxsize=1)(partial(load_parent_model, job))

        def pseudo_label(step_number: int, row: int) -> Pixels:
            role = f"{LABELLER_ROLE}{step_number}"
            if role not in job.parents:
                return np.zeros(frames.size, np.uint8)
            predict = full_model_predictor(load_model(role), frames)
            with float32_inference():
                logits = predict(np.array([row]))
            batch = upsampled_argmax(logits, frames.size)  # 1 × height × width
            channels: Pixels = batch[0].cpu().numpy()
            return class_id_of_channel[channels]

        return pseudo_label
