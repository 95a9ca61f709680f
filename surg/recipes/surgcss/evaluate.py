"""The `fuse` and `evaluate` stages: all that a DWF trial computes."""

import torch

from surg.metrics.counts import COUNTS_FILE
from surg.models.build import HEAD_FILE
from surg.models.weights import read_metadata, save_weights
from surg.pipeline.stage import Stage, StageJob
from surg.rebalance.dwf import FuseSettings, Fusion
from surg.recipes.surgcss.parents import fresh_head, score_head


class Fuse(Stage):
    version = 1
    light = True
    checkpoints = (HEAD_FILE,)

    settings: FuseSettings

    def run(self, job: StageJob) -> None:
        fusion = job.workspace.get_or_load(
            ("fusion", job.parents["model"].digest, job.parents["head"].digest),
            lambda: Fusion(fresh_head(job, "model"), fresh_head(job, "head")),
        )
        architecture = read_metadata(job.parents["head"].path(HEAD_FILE))
        save_weights(job.folder / HEAD_FILE, fusion.weights(self.settings), architecture)


class Evaluate(Stage):
    """Scores the saved head of `head` on the backbone of `model`."""

    version = 1
    light = True

    split: str
    channels: tuple[int, ...]
    base_count: int

    def run(self, job: StageJob) -> None:
        head = fresh_head(job, "head")
        result = score_head(job, head, self.split, self.channels, self.base_count)
        save_weights(
            job.folder / COUNTS_FILE,
            {name: torch.from_numpy(values) for name, values in result.counts.items()},
        )
