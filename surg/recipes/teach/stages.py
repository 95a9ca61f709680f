"""The stages that stand in for the training which the parent model has behind it."""

import shutil

import torch
from safetensors.torch import load_file

from surg.continual.protocol import Step
from surg.continual.scoring import full_model_predictor, score_split
from surg.models.build import BACKBONE_FILE, HEAD_FILE, load_model
from surg.models.weights import read_metadata, save_weights
from surg.pipeline.stage import Stage, StageJob
from surg.rebalance.memory import Cutouts, CutoutSettings, class_shares, collect_cutouts
from surg.recipes.decode import load_frames
from surg.recipes.surgcss.incremental import CARRIED_FILE
from surg.recipes.surgcss.inpaint import BACKGROUNDS_FILE
from surg.recipes.surgcss.memory import CUTOUTS_FILE
from surg.recipes.surgcss.parents import record
from surg.recipes.teach.memory_store import find_file


class InheritModel(Stage):
    """The parent's weights, and their scores on the frames that will judge the taught model."""

    version = 1

    backbone: str
    head: str
    channels: tuple[int, ...]

    def run(self, job: StageJob) -> None:
        backbone = shutil.copyfile(find_file(self.backbone), job.folder / BACKBONE_FILE)
        head = shutil.copyfile(find_file(self.head), job.folder / HEAD_FILE)
        save_weights(job.folder / CARRIED_FILE, {})
        frames = load_frames(job)
        predict = full_model_predictor(load_model(backbone, head, job.workspace.device), frames)
        record(job, score_split(predict, frames, "val", self.channels, len(self.channels) - 1))


class InheritBackgrounds(Stage):
    """The new frames cannot give any: they show old instruments that no mask marks."""

    version = 1

    backgrounds: str

    def run(self, job: StageJob) -> None:
        shutil.copyfile(find_file(self.backgrounds), job.folder / BACKGROUNDS_FILE)


class ExtendMemory(Stage):
    """The parent's cut-outs, and those of the new classes."""

    version = 1

    cutouts: str
    new: tuple[int, ...]
    settings: CutoutSettings
    seed: int

    def run(self, job: StageJob) -> None:
        frames, steps = load_frames(job), [Step(old=(), new=self.new)]
        inherited = find_file(self.cutouts)
        old = vars(Cutouts.from_tensors(load_file(inherited)))
        new = vars(collect_cutouts(frames, steps, self.settings, self.seed))
        joined = Cutouts(**{field: torch.cat([old[field], new[field]]) for field in old})
        # How many frames each set stood for is unknown, so the two count equally.
        before, now = read_metadata(inherited), class_shares(frames, steps)
        shares = [share / 2 for share in (before[0] + now[0], *before[1:], *now[1:])]
        save_weights(job.folder / CUTOUTS_FILE, joined.tensors(), shares)
