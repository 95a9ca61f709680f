"""The stages that load a parent model and its memory, in place of training and collecting them."""

import shutil
from typing import Annotated

import torch
from safetensors.torch import load_file

from surg.continual.protocol import Step
from surg.continual.scoring import full_model_predictor
from surg.models.build import BACKBONE_FILE, HEAD_FILE, load_encoder, load_head, save_encoder
from surg.models.network import Encoder, EncoderSpec, SegmentationModel
from surg.models.postprocess import Postprocessor
from surg.models.weights import read_metadata, save_weights
from surg.pipeline.stage import Stage, StageJob
from surg.rebalance.memory import Cutouts, CutoutSettings, class_shares, collect_cutouts
from surg.rebalance.memory_store import find_stored_file
from surg.recipes.decode import load_frames
from surg.recipes.features import FEATURES, Features, frozen_encoder
from surg.recipes.parents import score_and_log
from surg.recipes.surgcss.inpaint import BACKGROUNDS_FILE
from surg.recipes.surgcss.memory import CUTOUTS_FILE
from surg.recipes.surgcss.ridge import SUMS_FILE
from surg.recipes.train import CARRIED_FILE
from surg.settings import AddedLater, Settings


class ParentPostprocess(Settings):
    thresholds: tuple[float, ...] = ()
    """The confidence that each of its instruments needs."""
    vote: bool = False
    """Whether it gives each component one class."""
    min_area: float = 0.0
    """The smallest component that it keeps."""


class InheritModel(Stage):
    """Copies the parent's weights, and scores them on the taught model's validation frames."""

    version = 1

    backbone: str  # a digest in the memory store, as is `head`
    head: str
    channels: tuple[int, ...]
    postprocess: Annotated[ParentPostprocess, AddedLater] = ParentPostprocess()

    def run(self, job: StageJob) -> None:
        device = job.workspace.device
        if FEATURES in job.parents:
            encoder: Encoder = frozen_encoder(job)
            save_encoder(job.folder / BACKBONE_FILE, encoder)
        else:
            backbone = shutil.copyfile(find_stored_file(self.backbone), job.folder / BACKBONE_FILE)
            encoder = load_encoder(backbone, device)
        head = shutil.copyfile(find_stored_file(self.head), job.folder / HEAD_FILE)
        save_weights(job.folder / CARRIED_FILE, {})

        model = SegmentationModel(encoder, load_head(head, device)).eval()
        predict = full_model_predictor(model, load_frames(job))
        postprocess = Postprocessor(**dict(self.postprocess))
        base_count = len(self.channels) - 1
        score_and_log(
            job, lambda rows: postprocess(predict(rows)), "val", self.channels, base_count
        )


class InheritRidgeModel(InheritModel):
    """Copies a ridge model's sums too, to which the new step adds."""

    sums: str  # a digest in the memory store

    def run(self, job: StageJob) -> None:
        shutil.copyfile(find_stored_file(self.sums), job.folder / SUMS_FILE)
        super().run(job)


class InheritFeatures(Features):
    """The features of the parent's frozen encoder."""

    backbone: str  # a digest in the memory store

    def build_encoder(self, job: StageJob) -> Encoder:
        return load_encoder(find_stored_file(self.backbone), torch.device("cpu"))

    def encoder_spec(self) -> EncoderSpec:
        return EncoderSpec.from_json(read_metadata(find_stored_file(self.backbone)))


class InheritBackgrounds(Stage):
    """Copies the parent's backgrounds.

    The new frames cannot give any, since they show old instruments that no mask marks.
    """

    version = 1

    backgrounds: str  # a digest in the memory store

    def run(self, job: StageJob) -> None:
        shutil.copyfile(find_stored_file(self.backgrounds), job.folder / BACKGROUNDS_FILE)


class ExtendMemory(Stage):
    """Adds cut-outs of the new classes to the parent's."""

    version = 1

    cutouts: str  # a digest in the memory store
    new: tuple[int, ...]
    settings: CutoutSettings
    seed: int

    def run(self, job: StageJob) -> None:
        frames = load_frames(job)
        steps = [Step(old=(), new=self.new)]
        parent_file = find_stored_file(self.cutouts)
        old = Cutouts.from_tensors(load_file(parent_file))
        # Features for only some classes would tell those apart from the others.
        stored_maps = frozen_encoder(job).stored_maps if old.cells else None
        new = collect_cutouts(frames, steps, self.settings, self.seed, stored_maps)
        joined = Cutouts.concatenate([old, new])

        # The parent's number of frames is unknown, so both sets of shares get the same weight.
        old_background, *old_shares = read_metadata(parent_file)
        new_background, *new_shares = class_shares(frames, steps)
        summed = [old_background + new_background, *old_shares, *new_shares]
        save_weights(job.folder / CUTOUTS_FILE, joined.tensors(), [share / 2 for share in summed])
