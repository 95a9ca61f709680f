"""The `fuse` stage. With `evaluate`, it is all that a DWF trial computes."""

from surg.models.build import HEAD_FILE
from surg.models.weights import read_metadata, save_weights
from surg.pipeline.stage import Stage, StageJob
from surg.rebalance.dwf import FuseSettings, Fusion
from surg.recipes.parents import load_parent_head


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
