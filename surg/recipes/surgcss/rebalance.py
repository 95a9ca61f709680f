"""The `blend` and `rebalance` stages."""

from functools import partial

import torch
from safetensors.torch import load_file
from torch import Tensor

from surg.data.store.overlay import overlay, sheet
from surg.models.build import BACKBONE_FILE, HEAD_FILE, save_head
from surg.models.weights import read_metadata, save_weights
from surg.pipeline.stage import Stage, StageJob
from surg.rebalance.blend import Blender, BlendSettings, majority_classes
from surg.rebalance.calibration import fit_offsets, fold_offsets
from surg.rebalance.compose import Backgrounds, Composer, Placements
from surg.rebalance.memory import Cutouts
from surg.rebalance.trainer import RebalanceLearner, RebalanceSchedule, encode
from surg.recipes.surgcss.inpaint import BACKGROUNDS_FILE, SHEET_COLUMNS
from surg.recipes.surgcss.memory import CUTOUTS_FILE
from surg.recipes.surgcss.parents import fresh_head, score_head, shared_model
from surg.training.device import Precision, autocast
from surg.training.features import Chunk
from surg.training.loop import fit

PLACEMENTS_FILE = "placements.safetensors"


def _materials(job: StageJob) -> tuple[str, str]:
    return job.parents["memory"].digest, job.parents["backgrounds"].digest


def _composer(job: StageJob) -> Composer:
    def load() -> Composer:
        cutouts = Cutouts.from_tensors(load_file(job.parents["memory"].path(CUTOUTS_FILE)))
        backgrounds = Backgrounds(**load_file(job.parents["backgrounds"].path(BACKGROUNDS_FILE)))
        return Composer(cutouts, backgrounds, job.workspace.device)

    return job.workspace.get_or_load(("composer", *_materials(job)), load)


class Blend(Stage):
    """Class-aware blending has a `model` parent to probe; random blending has none."""

    version = 2

    settings: BlendSettings
    paste: bool  # False for replay, whose stored frames are only warped
    channels: tuple[int, ...]
    seed: int
    precision: Precision | None

    def run(self, job: StageJob) -> None:
        composer = _composer(job)
        probe = partial(self._probe, job) if "model" in job.parents else None
        blender = Blender(composer, self.settings, self.seed)
        placements = blender.place(probe, job.report, paste=self.paste)
        save_weights(job.folder / PLACEMENTS_FILE, placements.tensors(), blender.sample_count)
        shown = composer.render(placements.chunks()[0])
        images, labels = (
            part[:SHEET_COLUMNS].cpu().numpy() for part in (shown.images, shown.labels)
        )
        job.show("composites", sheet([images, overlay(images, labels)]))

    def _probe(self, job: StageJob, placements: Placements) -> Tensor:
        def compute() -> Chunk:
            assert self.precision is not None
            with torch.no_grad(), autocast(job.workspace.device, self.precision):
                composites = _composer(job).render(placements)
                return (majority_classes(shared_model(job), self.channels, composites),)

        key = (job.parents["model"].digest, *_materials(job), placements.digest(), self.precision)
        return job.workspace.features.get(("probe", *key), compute)[0].clone()


class Rebalance(Stage):
    version = 2
    checkpoints = (HEAD_FILE,)

    schedule: RebalanceSchedule
    channels: tuple[int, ...]
    base_count: int
    seed: int
    precision: Precision

    def run(self, job: StageJob) -> None:
        path = job.parents["blend"].path(PLACEMENTS_FILE)
        parts = Placements(**load_file(path)).chunks()
        chunks = []
        for part in parts:
            chunks.append(self._encoded(job, part))
            job.report("features", len(chunks), len(parts))
        head = fresh_head(job, "model")
        learner = RebalanceLearner(head, chunks, read_metadata(path), self.channels, self.schedule)
        session = job.training_context(self.seed, self.precision)
        job.curves = fit(learner, self.schedule, session)
        if self.schedule.calibration is not None:
            shares = read_metadata(job.parents["memory"].path(CUTOUTS_FILE))
            real = torch.tensor(shares, device=session.device)
            logits, labels = learner.labelled_logits(session)
            offsets = fit_offsets(logits, labels, real, self.schedule.calibration)
            fold_offsets(head.classifier, offsets)
        save_head(job.folder / HEAD_FILE, head)
        score_head(job, head, "val", self.channels, self.base_count)

    def _encoded(self, job: StageJob, placements: Placements) -> Chunk:
        def compute() -> Chunk:
            composites = _composer(job).render(placements)
            return encode(shared_model(job).backbone, composites, self.precision)

        backbone = job.parents["model"].outputs[BACKBONE_FILE]
        key = ("blended", backbone, *_materials(job), placements.digest(), self.precision)
        return job.workspace.features.get(key, compute)
