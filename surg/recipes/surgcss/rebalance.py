"""The `blend` and `rebalance` stages."""

from functools import partial

import torch
from safetensors.torch import load_file
from torch import Tensor

from surg.continual.scoring import score_split
from surg.data.store.overlay import overlay, sheet
from surg.models.build import HEAD_FILE, save_head
from surg.models.network import Decoder
from surg.models.weights import read_metadata, save_weights
from surg.pipeline.stage import Stage, StageJob
from surg.rebalance.blend import Blender, BlendSettings, majority_classes
from surg.rebalance.calibration import add_offsets_to_bias, fit_offsets
from surg.rebalance.compose import CHUNK_SIZE, Placements
from surg.rebalance.leftovers import find_leftovers, ignore_leftovers
from surg.rebalance.trainer import RebalanceLearner, RebalanceSchedule, encode_composites
from surg.recipes.decode import load_frames
from surg.recipes.parents import (
    backbone_digest,
    cached_feature_predictor,
    load_parent_head,
    model_digests,
    score_and_log,
    shared_parent_model,
)
from surg.recipes.surgcss.composites import (
    background_maps,
    memory_digests,
    render_for_model,
    shared_composer,
)
from surg.recipes.surgcss.inpaint import SHEET_COLUMNS
from surg.recipes.surgcss.memory import CUTOUTS_FILE
from surg.training.device import Precision, autocast
from surg.training.feature_cache import Chunk
from surg.training.loop import fit

PLACEMENTS_FILE = "placements.safetensors"  # its metadata holds the number of samples


class Blend(Stage):
    """Chooses where each cut-out is pasted. The composites are rendered later, when needed.

    Class-aware blending probes the parent `model`. Random blending has no such parent.
    """

    version = 2

    settings: BlendSettings
    paste: bool  # False for replay, whose stored frames are only warped
    channels: tuple[int, ...]
    seed: int
    precision: Precision | None  # None if no model is run

    def run(self, job: StageJob) -> None:
        composer = shared_composer(job)
        probe = partial(self._probe, job) if "model" in job.parents else None
        blender = Blender(composer, self.settings, self.seed)
        placements = blender.place(probe, job.report, paste=self.paste)
        save_weights(job.folder / PLACEMENTS_FILE, placements.tensors(), blender.sample_count)

        examples = composer.render(placements.chunks()[0])
        images = examples.images[:SHEET_COLUMNS].cpu().numpy()
        labels = examples.labels[:SHEET_COLUMNS].cpu().numpy()
        job.show("composites", sheet([images, overlay(images, labels)]))

    def _probe(self, job: StageJob, placements: Placements) -> Tensor:
        """Return the class that the model predicts most often for each pasted cut-out."""

        def compute() -> Chunk:
            assert self.precision is not None
            with torch.no_grad(), autocast(job.workspace.device, self.precision):
                composites = render_for_model(job, placements, self.precision)
                return (majority_classes(shared_parent_model(job), self.channels, composites),)

        inputs = (*model_digests(job), *memory_digests(job))
        key = ("probe", *inputs, placements.digest(), self.precision)
        (class_ids,) = job.workspace.features.get(key, compute)
        return class_ids.clone()


class Rebalance(Stage):
    """Trains the head of the parent `model` on the composites, with the backbone frozen."""

    version = 2
    prunable = True
    checkpoints = (HEAD_FILE,)

    schedule: RebalanceSchedule
    channels: tuple[int, ...]
    base_count: int
    seed: int
    precision: Precision

    def run(self, job: StageJob) -> None:
        placements_file = job.parents["blend"].path(PLACEMENTS_FILE)
        sample_count = read_metadata(placements_file)
        placement_chunks = Placements(**load_file(placements_file)).chunks()
        head = load_parent_head(job, "model")
        leftovers = self._find_leftovers(job) if self.schedule.ignore_leftovers else None
        features = []
        for placements in placement_chunks:
            labels, *others = self._backbone_features(job, head, placements)
            if leftovers is not None:
                labels = ignore_leftovers(labels, leftovers, placements)
            features.append((labels, *others))
            job.report("features", len(features), len(placement_chunks))

        predict = cached_feature_predictor(job, head)

        def validate() -> float:
            scores = score_split(predict, load_frames(job), "val", self.channels, self.base_count)
            return scores.metrics["val/miou"]

        learner = RebalanceLearner(
            head, features, sample_count, self.channels, self.schedule, validate
        )
        context = job.training_context(self.seed, self.precision)
        job.curves = fit(learner, self.schedule, context)

        if self.schedule.calibration is not None:
            shares = read_metadata(job.parents["memory"].path(CUTOUTS_FILE))
            real_shares = torch.tensor(shares, device=context.device)  # one for each channel
            logits, labels = learner.labelled_logits(context)
            offsets = fit_offsets(logits, labels, real_shares, self.schedule.calibration)
            add_offsets_to_bias(head.classifier, offsets)

        save_head(job.folder / HEAD_FILE, head)
        score_and_log(job, predict, "val", self.channels, self.base_count)

    @torch.no_grad()
    def _find_leftovers(self, job: StageJob) -> Tensor:
        """Return masks of the instruments that the parent `model` sees in each background."""
        head = shared_parent_model(job).head
        backgrounds = shared_composer(job).backgrounds
        size = backgrounds.pixels.shape[1:3]
        masks = []
        for number, chunk in enumerate(background_maps(job, self.precision)):
            maps = [feature_map.to(job.workspace.device).float() for feature_map in chunk]
            labels = backgrounds.labels
            chunk_labels = None if labels is None else labels.split(CHUNK_SIZE)[number]
            masks.append(find_leftovers(head(maps, size).coarse_logits, chunk_labels))
        return torch.cat(masks)

    def _backbone_features(self, job: StageJob, head: Decoder, placements: Placements) -> Chunk:
        """Return the features and labels of a chunk of composites, from the cache if possible."""

        def compute() -> Chunk:
            composites = render_for_model(job, placements, self.precision)
            return encode_composites(shared_parent_model(job), composites, self.precision)

        inputs = (backbone_digest(job), head.spec.name, *memory_digests(job))
        key = ("blended", *inputs, placements.digest(), self.precision)
        return job.workspace.features.get(key, compute)
