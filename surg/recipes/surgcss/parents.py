"""Reading models, and their cached features, from a stage's parents."""

from collections.abc import Sequence

import torch
from torch import Tensor

from surg.continual.scoring import Predict, SplitScores, score_split
from surg.data.store.frames import Rows
from surg.models.build import BACKBONE_FILE, HEAD_FILE, load_head, load_model
from surg.models.deeplab import DeepLab, Head
from surg.pipeline.stage import StageJob
from surg.recipes.decode import load_frames
from surg.training.features import Chunk

# A parent `<role>-head` holds a head that takes the place of that model's own.
HEAD_ROLE_SUFFIX = "-head"


def fresh_model(job: StageJob, role: str = "model") -> DeepLab:
    entry = job.parents[role]
    head = job.parents.get(role + HEAD_ROLE_SUFFIX, entry)
    return load_model(entry.path(BACKBONE_FILE), head.path(HEAD_FILE), job.workspace.device)


def shared_model(job: StageJob) -> DeepLab:
    """The incremental model, whose backbone is frozen from `blend` on."""
    return job.workspace.get_or_load(
        ("model", job.parents["model"].digest), lambda: fresh_model(job)
    )


def fresh_head(job: StageJob, role: str) -> Head:
    return load_head(job.parents[role].path(HEAD_FILE), job.workspace.device)


def head_alone(job: StageJob, head: Head) -> Predict:
    """Predict from cached features. The backbone is not even loaded unless some are missing."""
    frames, device = load_frames(job), job.workspace.device
    owner = (job.parents["model"].outputs[BACKBONE_FILE], job.parents["data"].digest)

    def encode(rows: Rows) -> Chunk:
        images = torch.from_numpy(frames.images(rows)).to(device)
        fine, *_, coarse = shared_model(job).backbone(images)
        return fine, coarse

    def predict(rows: Rows) -> Tensor:
        stages = job.workspace.features.get((*owner, rows.tobytes()), lambda: encode(rows))
        logits: Tensor = head([maps.to(device) for maps in stages], frames.size).coarse_logits
        return logits

    return predict


def score_head(
    job: StageJob, head: Head, split: str, channels: Sequence[int], base_count: int
) -> SplitScores:
    return record(
        job, score_split(head_alone(job, head), load_frames(job), split, channels, base_count)
    )


def record(job: StageJob, result: SplitScores) -> SplitScores:
    job.metrics |= result.metrics
    job.show("overlays", result.sheet)
    return result
