"""Runs a pipeline's plan on this process's device."""

from collections.abc import Callable

import torch

from surg.digests import derive_seed
from surg.engine.cache import StageCache
from surg.engine.runner import BaseRunner
from surg.engine.stage import BaseJob, Node
from surg.pipeline.stage import StageJob
from surg.pipeline.workspace import Workspace
from surg.progress import ReportProgress, ignore_progress


class Runner(BaseRunner):
    """The engine's runner, which also seeds each stage and gives it the workspace."""

    def __init__(
        self,
        cache: StageCache | None = None,
        workspace: Workspace | None = None,
        report: ReportProgress = ignore_progress,
        on_computed: Callable[[Node], object] = lambda node: None,
    ) -> None:
        super().__init__(cache, report, on_computed)
        self.workspace = workspace or Workspace()

    def run_stage(self, node: Node, job: BaseJob) -> None:
        self.workspace.features.begin_stage()
        # Whatever ran before in this process must leave no trace in the result.
        torch.default_generator.manual_seed(derive_seed(getattr(node.stage, "seed", None)))
        stage_job = StageJob(**vars(job), workspace=self.workspace)
        node.stage.run(stage_job)
        job.metrics = stage_job.metrics
        job.curves = stage_job.curves
