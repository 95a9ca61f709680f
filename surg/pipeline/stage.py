"""The engine's stage and job, with what a training needs: a device and a training context."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Self

from PIL import Image

from surg.engine.stage import BaseJob, BaseStage, Node
from surg.pipeline.workspace import Workspace
from surg.training.device import Precision
from surg.training.learner import TrainingContext

__all__ = ["Node", "Stage", "StageJob"]  # all that a pipeline needs to define its plan


@dataclass(kw_only=True)
class StageJob(BaseJob):
    """What `Stage.run` is given: its parents' outputs, a folder for its own, and the workspace."""

    workspace: Workspace

    def training_context(self, seed: int, precision: Precision) -> TrainingContext:
        """Return the context for `fit`, with this stage's checkpoint, progress and pruner."""
        return TrainingContext(
            seed=seed,
            device=self.workspace.device,
            precision=precision,
            label=self.name,
            report=self.report,
            checkpoint=self.checkpoint,
            checkpoint_saved=self.checkpoint_saved,
            pruner=self.pruner,
        )

    def show(self, name: str, picture: Image.Image) -> None:
        """Save a picture for MLflow to show."""
        picture.save(self.view(f"{name}.jpg"), quality=90)


class Stage(BaseStage):
    """A step of a pipeline. Its fields are its settings; a field named `seed` seeds torch.

    Never list frames or cut-outs in `checkpoints`: they are patient pixels.
    """

    @abstractmethod
    def run(self, job: StageJob) -> None:
        """Write the outputs into `job.folder`, and any scores into `job.metrics`."""

    def for_all_folds(self) -> Self | None:
        """Return a stage that all folds of a cross-validation can share, if there is one."""
        return None
