"""Loads models from a stage's parents, and scores them. All SurgCSS stages share this code."""

from collections.abc import Sequence

import torch
from torch import Tensor

from surg.continual.scoring import Predictor, SplitScores, score_split
from surg.data.store.frames import Rows
from surg.models.build import BACKBONE_FILE, HEAD_FILE, load_head, load_model
from surg.models.deeplab import DeepLab, Head
from surg.pipeline.stage import StageJob
from surg.recipes.decode import load_frames
from surg.training.feature_cache import Chunk

# A parent with the role `<role>-head` has a head that replaces that of the model `<role>`.
HEAD_ROLE_SUFFIX = "-head"


def load_parent_model(job: StageJob, role: str = "model") -> DeepLab:
    """Load a new copy of a parent's model, which the caller may train."""
    model_entry = job.parents[role]
    head_entry = job.parents.get(role + HEAD_ROLE_SUFFIX, model_entry)
    return load_model(
        model_entry.path(BACKBONE_FILE), head_entry.path(HEAD_FILE), job.workspace.device
    )


def load_parent_head(job: StageJob, role: str) -> Head:
    """Load a new copy of a parent's head, which the caller may train."""
    return load_head(job.parents[role].path(HEAD_FILE), job.workspace.device)


def shared_parent_model(job: StageJob) -> DeepLab:
    """Return the worker's one copy of the parent `model`. The caller must not change it."""
    key = ("model", job.parents["model"].digest)
    return job.workspace.get_or_load(key, lambda: load_parent_model(job))


def cached_feature_predictor(job: StageJob, head: Head) -> Predictor:
    """Return a function that runs `head` on cached features of the parent `model`'s backbone.

    The backbone is loaded only if some features are not in the cache.
    """
    frames = load_frames(job)
    device = job.workspace.device
    backbone_digest = job.parents["model"].outputs[BACKBONE_FILE]
    data_digest = job.parents["data"].digest

    def run_backbone(rows: Rows) -> Chunk:
        images = torch.from_numpy(frames.images(rows)).to(device)  # batch × height × width × RGB
        fine, *_, coarse = shared_parent_model(job).backbone(images)
        return fine, coarse

    def predict(rows: Rows) -> Tensor:
        key = (backbone_digest, data_digest, rows.tobytes())
        features = job.workspace.features.get(key, lambda: run_backbone(rows))
        output = head([feature_map.to(device) for feature_map in features], frames.size)
        logits: Tensor = output.coarse_logits  # batch × channels × height/4 × width/4
        return logits

    return predict


def score_and_log(
    job: StageJob, predict: Predictor, split: str, channels: Sequence[int], base_count: int
) -> SplitScores:
    """Score a split, and add the metrics and a sheet of overlays to the stage's results."""
    scores = score_split(predict, load_frames(job), split, channels, base_count)
    job.metrics |= scores.metrics
    job.show("overlays", scores.sheet)
    return scores
