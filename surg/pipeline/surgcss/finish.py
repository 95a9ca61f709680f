"""The `fuse` and `evaluate` stages: all that a DWF trial computes."""

import torch

from surg.continual.model import HEAD_FILE
from surg.metrics.counts import COUNTS_FILE
from surg.pipeline.stage import Job, Stage
from surg.pipeline.surgcss.models import fresh_head, score_head
from surg.rebalance.dwf import FuseSettings, Fusion
from surg.training.weights import read_facts, save_weights


class Fuse(Stage):
    version = 1
    light = True
    checkpoints = (HEAD_FILE,)

    settings: FuseSettings

    def run(self, job: Job) -> None:
        fusion = job.workspace.keep(
            ("fusion", job.parents["model"].digest, job.parents["head"].digest),
            lambda: Fusion(fresh_head(job, "model"), fresh_head(job, "head")),
        )
        architecture = read_facts(job.parents["head"].path(HEAD_FILE))
        save_weights(job.folder / HEAD_FILE, fusion.weights(self.settings), architecture)


class Evaluate(Stage):
    """Scores the saved head of `head` on the backbone of `model`."""

    version = 1
    light = True

    split: str
    channels: tuple[int, ...]
    base_count: int

    def run(self, job: Job) -> None:
        head = fresh_head(job, "head")
        result = score_head(job, head, self.split, self.channels, self.base_count)
        save_weights(
            job.folder / COUNTS_FILE,
            {name: torch.from_numpy(values) for name, values in result.counts.items()},
        )
