"""Loads models from a stage's parents, and scores them. The recipes' stages share this code."""

from collections.abc import Sequence

import torch
from torch import Tensor

from surg.continual.scoring import Predictor, SplitScores, score_split
from surg.data.store.frames import Rows
from surg.models.build import BACKBONE_FILE, HEAD_FILE, load_encoder, load_head
from surg.models.network import Decoder, Encoder, SegmentationModel
from surg.pipeline.stage import StageJob
from surg.recipes.decode import load_frames
from surg.recipes.features import FEATURES, frozen_encoder
from surg.training.feature_cache import Chunk
from surg.training.stored_features import expect_rows

# A parent with the role `<role>-head` has a head that replaces that of the model `<role>`.
HEAD_ROLE_SUFFIX = "-head"


def load_parent_model(job: StageJob, role: str = "model") -> SegmentationModel:
    """Load a new copy of a parent's model, which the caller may train."""
    model_entry = job.parents[role]
    head_entry = job.parents.get(role + HEAD_ROLE_SUFFIX, model_entry)
    device = job.workspace.device
    if FEATURES in job.parents:
        encoder: Encoder = frozen_encoder(job)
    else:
        encoder = load_encoder(model_entry.path(BACKBONE_FILE), device)
    return SegmentationModel(encoder, load_head(head_entry.path(HEAD_FILE), device)).eval()


def backbone_digest(job: StageJob) -> str:
    """Return the digest of the weights of the parent `model`'s backbone."""
    return job.parents[FEATURES if FEATURES in job.parents else "model"].outputs[BACKBONE_FILE]


def model_digests(job: StageJob) -> list[str]:
    """Return the digests of the parents that `load_parent_model` reads."""
    return [job.parents[role].digest for role in ("model", FEATURES) if role in job.parents]


def load_parent_head(job: StageJob, role: str) -> Decoder:
    """Load a new copy of a parent's head, which the caller may train."""
    return load_head(job.parents[role].path(HEAD_FILE), job.workspace.device)


def shared_parent_model(job: StageJob) -> SegmentationModel:
    """Return the worker's one copy of the parent `model`. The caller must not change it."""
    key = ("model", *model_digests(job))
    return job.workspace.get_or_load(key, lambda: load_parent_model(job))


def cached_feature_predictor(job: StageJob, head: Decoder) -> Predictor:
    """Return a function that runs `head` on cached features of the parent `model`'s backbone.

    The backbone is loaded only if some features are not in the cache. A frozen one never is.
    """
    frames = load_frames(job)
    device = job.workspace.device
    inputs = (backbone_digest(job), job.parents["data"].digest, head.spec.name)
    encoder = frozen_encoder(job) if FEATURES in job.parents else None

    def run_backbone(rows: Rows) -> Chunk:
        images = torch.from_numpy(frames.images(rows)).to(device)  # batch × height × width × RGB
        backbone = encoder or shared_parent_model(job).backbone
        expect_rows(backbone, images, rows)
        return tuple(head.used_maps(backbone(images)))

    def predict(rows: Rows) -> Tensor:
        if encoder:  # a frozen encoder's features are on disk already, at half the size
            features = run_backbone(rows)
        else:
            key = (*inputs, rows.tobytes())
            features = job.workspace.features.get(key, lambda: run_backbone(rows))
        output = head([feature_map.to(device) for feature_map in features], frames.size)
        logits: Tensor = output.coarse_logits  # batch × channels × coarse height × coarse width
        return logits

    return predict


def score_and_log(
    job: StageJob, predict: Predictor, split: str, channels: Sequence[int], base_count: int | None
) -> SplitScores:
    """Score a split, and add the metrics and a sheet of overlays to the stage's results."""
    scores = score_split(predict, load_frames(job), split, channels, base_count)
    job.metrics |= scores.metrics
    job.show("overlays", scores.sheet)
    return scores
