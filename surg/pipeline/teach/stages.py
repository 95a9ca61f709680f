"""The stages that stand in for the training which the parent model has behind it."""

import shutil

import torch
from safetensors.torch import load_file

from surg.continual.model import BACKBONE_FILE, HEAD_FILE, load_model
from surg.continual.protocol import Step
from surg.continual.scoring import score, whole_model
from surg.pipeline.decode import frames_of
from surg.pipeline.stage import Job, Stage
from surg.pipeline.surgcss.inpaint import BACKGROUNDS_FILE
from surg.pipeline.surgcss.learn import CARRIED_FILE
from surg.pipeline.surgcss.models import record
from surg.pipeline.surgcss.remember import CUTOUTS_FILE
from surg.pipeline.teach.memories import recall
from surg.rebalance.memory import Cutouts, CutoutSettings, class_shares, collect_cutouts
from surg.training.weights import read_facts, save_weights


class InheritModel(Stage):
    """The parent's weights, and their scores on the frames that will judge the taught model."""

    version = 1

    backbone: str
    head: str
    channels: tuple[int, ...]

    def run(self, job: Job) -> None:
        backbone = shutil.copyfile(recall(self.backbone), job.folder / BACKBONE_FILE)
        head = shutil.copyfile(recall(self.head), job.folder / HEAD_FILE)
        save_weights(job.folder / CARRIED_FILE, {})
        frames = frames_of(job)
        predict = whole_model(load_model(backbone, head, job.workspace.device), frames)
        record(job, score(predict, frames, "val", self.channels, len(self.channels) - 1))


class InheritBackgrounds(Stage):
    """The new frames cannot give any: they show old instruments that no mask marks."""

    version = 1

    backgrounds: str

    def run(self, job: Job) -> None:
        shutil.copyfile(recall(self.backgrounds), job.folder / BACKGROUNDS_FILE)


class ExtendMemory(Stage):
    """The parent's cut-outs, and those of the new classes."""

    version = 1

    cutouts: str
    new: tuple[int, ...]
    settings: CutoutSettings
    seed: int

    def run(self, job: Job) -> None:
        frames, steps = frames_of(job), [Step(old=(), new=self.new)]
        inherited = recall(self.cutouts)
        old = vars(Cutouts.from_tensors(load_file(inherited)))
        new = vars(collect_cutouts(frames, steps, self.settings, self.seed))
        joined = Cutouts(**{field: torch.cat([old[field], new[field]]) for field in old})
        # How many frames each set stood for is unknown, so the two count equally.
        before, now = read_facts(inherited), class_shares(frames, steps)
        shares = [share / 2 for share in (before[0] + now[0], *before[1:], *now[1:])]
        save_weights(job.folder / CUTOUTS_FILE, joined.tensors(), shares)
