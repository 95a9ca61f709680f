"""The `postprocess` and `evaluate` stages, with which a model's plan ends."""

import json
from collections.abc import Sequence
from dataclasses import asdict

import torch

from surg.engine.entry import CacheEntry
from surg.engine.stage import Plan
from surg.inference.out_of_fold import PREDICTIONS_FILE, PredictionRecorder
from surg.inference.postprocess_search import PostprocessChoices, choose_postprocessor
from surg.metrics.counts import COUNTS_FILE
from surg.models.postprocess import Postprocessor
from surg.models.weights import save_weights
from surg.pipeline.folds import FOLD
from surg.pipeline.stage import Node, Stage, StageJob
from surg.recipes.decode import load_frames
from surg.recipes.parents import cached_feature_predictor, load_parent_head, score_and_log
from surg.settings import as_base_settings

POSTPROCESS = "postprocess"  # the node's name, and its role as a parent
POSTPROCESS_FILE = "postprocess.json"


class PostprocessSettings(PostprocessChoices):
    enabled: bool = True
    """If false, the model's output is used as it is."""


class Postprocess(Stage):
    """Chooses the post-processing of the parents' model, on the validation frames."""

    version = 1
    light = True
    checkpoints = (POSTPROCESS_FILE,)

    choices: PostprocessChoices
    channels: tuple[int, ...]

    def run(self, job: StageJob) -> None:
        predict = cached_feature_predictor(job, load_parent_head(job, "head"))
        chosen = choose_postprocessor(predict, load_frames(job), self.channels, self.choices)
        (job.folder / POSTPROCESS_FILE).write_text(json.dumps(asdict(chosen)), "utf-8")


def load_postprocessor(entry: CacheEntry | None) -> Postprocessor:
    """Return what a `postprocess` stage chose or, if there is none, one that changes nothing."""
    stored = json.loads(entry.path(POSTPROCESS_FILE).read_bytes()) if entry else {}
    return Postprocessor(**stored)


class Evaluate(Stage):
    """Scores the head of the parent `head` on the backbone of the parent `model`."""

    version = 1
    light = True

    split: str
    channels: tuple[int, ...]  # the class id of each output channel
    base_count: int | None  # how many instruments count as old; see `score_split`

    def run(self, job: StageJob) -> None:
        predict = cached_feature_predictor(job, load_parent_head(job, "head"))
        if FOLD in job.parents:
            predict = PredictionRecorder(predict)
        postprocess = load_postprocessor(job.parents.get(POSTPROCESS))
        scores = score_and_log(
            job, lambda rows: postprocess(predict(rows)), self.split, self.channels, self.base_count
        )
        counts = {name: torch.from_numpy(values) for name, values in scores.counts.items()}
        save_weights(job.folder / COUNTS_FILE, counts)
        if isinstance(predict, PredictionRecorder):
            predict.save(job.folder / PREDICTIONS_FILE)


def evaluation_plan(
    channels: Sequence[int],
    base_count: int | None,
    postprocess: PostprocessSettings,
    *,
    model: Node,
    head: Node,
) -> Plan:
    """Return the last nodes of a plan, which score `head` on the backbone of `model`."""
    parents = {"data": "data", "model": model.name, "head": head.name}
    evaluate = Evaluate(split="val", channels=tuple(channels), base_count=base_count)
    if not postprocess.enabled:
        return [Node("evaluate", evaluate, parents)]
    choices = as_base_settings(postprocess, PostprocessChoices)
    return [
        Node(POSTPROCESS, Postprocess(choices=choices, channels=tuple(channels)), parents),
        Node("evaluate", evaluate, parents | {POSTPROCESS: POSTPROCESS}),
    ]
