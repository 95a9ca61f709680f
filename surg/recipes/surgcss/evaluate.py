"""The `fuse` and `evaluate` stages, which are all that a DWF trial computes."""

import torch

from surg.continual.protocol import Step
from surg.metrics.counts import COUNTS_FILE
from surg.models.build import HEAD_FILE
from surg.models.weights import read_metadata, save_weights
from surg.pipeline.stage import Node, Stage, StageJob
from surg.rebalance.dwf import FuseSettings, Fusion
from surg.recipes.surgcss.parents import cached_feature_predictor, load_parent_head, score_and_log


class Fuse(Stage):
    """Fuses the head of the parent `model` with the rebalanced one of the parent `head`."""

    version = 1
    light = True
    checkpoints = (HEAD_FILE,)

    settings: FuseSettings

    def run(self, job: StageJob) -> None:
        fusion = job.workspace.get_or_load(
            ("fusion", job.parents["model"].digest, job.parents["head"].digest),
            lambda: Fusion(load_parent_head(job, "model"), load_parent_head(job, "head")),
        )
        architecture = read_metadata(job.parents["head"].path(HEAD_FILE))
        save_weights(job.folder / HEAD_FILE, fusion.weights(self.settings), architecture)


class Evaluate(Stage):
    """Scores the head of the parent `head` on the backbone of the parent `model`."""

    version = 1
    light = True

    split: str
    channels: tuple[int, ...]  # the class id of each output channel
    base_count: int  # how many instruments count as old

    def run(self, job: StageJob) -> None:
        predict = cached_feature_predictor(job, load_parent_head(job, "head"))
        scores = score_and_log(job, predict, self.split, self.channels, self.base_count)
        counts = {name: torch.from_numpy(values) for name, values in scores.counts.items()}
        save_weights(job.folder / COUNTS_FILE, counts)


def evaluate_node(steps: list[Step], *, model: Node, head: Node) -> Node:
    """Return the last node of a plan, which scores `head` on the backbone of `model`."""
    stage = Evaluate(split="val", channels=steps[-1].channels, base_count=len(steps[0].new))
    return Node("evaluate", stage, {"data": "data", "model": model.name, "head": head.name})
