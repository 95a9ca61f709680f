"""The stages that train a model: what all steps share, and the first step, on a new model."""

from typing import Any

import torch

from surg.continual.methods import find_method
from surg.continual.protocol import Step
from surg.continual.schedule import StepSchedule
from surg.continual.scoring import full_model_predictor
from surg.continual.trainer import StepLearner, train_step
from surg.models.build import (
    BACKBONE_FILE,
    HEAD_FILE,
    add_new_decoder,
    new_encoder,
    save_model,
)
from surg.models.network import Encoder, SegmentationModel
from surg.models.settings import Architecture
from surg.models.weights import Weights, save_weights
from surg.pipeline.stage import Stage, StageJob
from surg.recipes.decode import load_frames
from surg.recipes.features import frozen_encoder
from surg.recipes.parents import score_and_log
from surg.settings import ExternalInput
from surg.training.device import Precision
from surg.training.losses import find_loss, loss_weights
from surg.training.stored_features import expect_rows

CARRIED_FILE = "carried.safetensors"  # the method's state for the next step


class TrainStep(Stage):
    """The settings and the training that the base step and the incremental steps share."""

    data_parallel = True
    prunable = True
    checkpoints = (BACKBONE_FILE, HEAD_FILE)

    step: Step
    base_count: int | None  # how many instruments count as old; see `score_split`
    method: str
    method_version: str
    options: dict[str, Any]
    schedule: StepSchedule
    seed: int
    precision: Precision

    def classes_used(self) -> list[type]:
        method, _version = find_method(self.method)
        losses = [find_loss(name) for name in loss_weights(self.schedule.loss)]
        return [*super().classes_used(), method, *losses]

    def train(self, job: StageJob, previous: SegmentationModel, carried: Weights) -> None:
        """Train this step, starting from `previous`. Then save the model and score it."""
        frames = load_frames(job)
        method, _version = find_method(self.method)
        learner = StepLearner(
            previous=previous,
            carried=carried,
            method=method,
            options=method.Config(**self.options),
            step=self.step,
            frames=frames,
            schedule=self.schedule,
            context=job.training_context(self.seed, self.precision),
        )
        result = train_step(learner)
        job.curves = result.curves
        save_model(job.folder, result.model)
        save_weights(job.folder / CARRIED_FILE, result.carried)
        predict = full_model_predictor(result.model, frames)
        score_and_log(job, predict, "val", self.step.channels, self.base_count)


class Base(TrainStep):
    """Trains a new model on the first classes."""

    version = 1

    architecture: Architecture
    weights: ExternalInput | None  # None for a frozen encoder too, which the parent `features` has

    def classes_used(self) -> list[type]:
        model_classes = [self.architecture.encoder_class(), self.architecture.decoder_class()]
        return [*super().classes_used(), *model_classes]

    def run(self, job: StageJob) -> None:
        frames = load_frames(job)
        example_rows = frames.rows("train")[:1]
        example = torch.from_numpy(frames.images(example_rows))
        if self.architecture.frozen:
            encoder: Encoder = frozen_encoder(job)
            expect_rows(encoder, example, example_rows)
        else:
            encoder = new_encoder(self.architecture, self.weights, frames.size)
        model = add_new_decoder(encoder, self.architecture, len(self.step.channels), example)
        self.train(job, model, carried={})
