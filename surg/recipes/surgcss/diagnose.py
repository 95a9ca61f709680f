"""The `diagnose` stage, which writes figures and tables about the evaluated model."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from safetensors.numpy import load_file

from surg.continual.scoring import score_split
from surg.data.store.dataset import Dataset
from surg.engine.entry import VIEWS
from surg.engine.stage import Plan
from surg.metrics.counts import COUNTS_FILE
from surg.pipeline.stage import Node, Stage, StageJob
from surg.rebalance.diagnostics import DiagnosticsWriter
from surg.recipes.decode import load_frames
from surg.recipes.evaluate import POSTPROCESS, Evaluate
from surg.recipes.parents import cached_feature_predictor, load_parent_head
from surg.recipes.surgcss.incremental import is_step_node


class Diagnose(Stage):
    """Writes the diagnostics.

    Its parents are those of `evaluate`, that stage itself, and `step-0`, `step-1` and so on.
    """

    version = 1
    light = True

    split: str
    channels: tuple[int, ...]
    base_count: int
    step_count: int
    rebalanced: bool
    video_sources: tuple[str, ...]  # indexed by the videos' numbers in `Frames`

    def run(self, job: StageJob) -> None:
        writer = DiagnosticsWriter(
            job.folder / VIEWS, load_frames(job), self.split, self.channels, self.base_count
        )
        evaluation = job.parents["evaluate"]
        counts = load_file(evaluation.path(COUNTS_FILE))
        sources = np.array(self.video_sources)[counts["videos"]]
        writer.write_source_scores(sources, counts["confusion"])
        writer.write_confusion(counts["confusion"].sum(0))

        step_metrics = [job.parents[f"step-{number}"].metrics for number in range(self.step_count)]
        writer.write_forgetting(step_metrics, self._raw_metrics(job) if self.rebalanced else None)

        if self.rebalanced:
            roles = {"before rebalancing": "model", "after rebalancing": "head"}
        else:
            roles = {"as learned": "head"}
        heads = {title: load_parent_head(job, role) for title, role in roles.items()}
        writer.write_head_bias(heads)
        writer.write_feature_tsne(heads, partial(cached_feature_predictor, job))

        job.metrics |= writer.metrics
        job.curves |= writer.curves

    def _raw_metrics(self, job: StageJob) -> Mapping[str, float]:
        """Return the final model's scores without post-processing, as each step's are."""
        if POSTPROCESS not in job.parents:
            return job.parents["evaluate"].metrics
        predict = cached_feature_predictor(job, load_parent_head(job, "head"))
        frames = load_frames(job)
        return score_split(predict, frames, self.split, self.channels, self.base_count).metrics


def diagnose_node(dataset: Dataset, plan: Plan) -> Node:
    """Return the node that diagnoses the model which a plan evaluates."""
    evaluate = next(node for node in plan if node.name == "evaluate")
    assert isinstance(evaluate.stage, Evaluate) and evaluate.stage.base_count is not None
    step_names = [node.name for node in plan if is_step_node(node.name)]
    frame_sources = dataset.index["source"].to_pylist()
    frame_videos = dataset.index["video"].to_pylist()
    videos = dict.fromkeys(zip(frame_sources, frame_videos, strict=True))
    stage = Diagnose(
        split=evaluate.stage.split,
        channels=evaluate.stage.channels,
        base_count=evaluate.stage.base_count,
        step_count=len(step_names),
        rebalanced=evaluate.parents["head"] != evaluate.parents["model"],
        video_sources=tuple(source for source, _video in videos),
    )
    step_parents = {f"step-{number}": name for number, name in enumerate(step_names)}
    return Node("diagnose", stage, evaluate.parents | {"evaluate": "evaluate"} | step_parents)
