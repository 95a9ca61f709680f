"""Trains one incremental step, with any method."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from surg.continual.batches import StepBatches, coarse_labels
from surg.continual.losses import merge_old_into_background, merge_unlabelled_into_background
from surg.continual.method import Method, StepContext
from surg.continual.protocol import Step
from surg.continual.schedule import HeadSchedule, StepSchedule
from surg.continual.scoring import full_model_predictor, score_split
from surg.data.store.frames import Frames
from surg.engine.entry import Curves
from surg.engine.user_code.importer import class_name_of, is_class_id
from surg.models.build import grow_classifier
from surg.models.network import Output, SegmentationModel, upsample_logits
from surg.models.weights import Weights
from surg.settings import Settings
from surg.training.averaging import WeightAverage
from surg.training.layer_decay import layer_wise_groups
from surg.training.learner import Batch, Learner, ParameterGroup, TrainingContext
from surg.training.loop import fit
from surg.training.losses import find_loss, loss_weights

# Each method computes its own variant of this term of the `loss` setting.
METHODS_OWN_LOSS = "cross_entropy"


def freeze_norm_statistics(module: nn.Module) -> None:
    """Put the batch norms in evaluation mode. Their weights and biases still train."""
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eval()


def head_parameter_groups(head: nn.Module, schedule: HeadSchedule) -> list[ParameterGroup]:
    """Return two groups of parameters, since the classifier has its own learning rate."""
    named = list(head.named_parameters())
    classifier = [weight for name, weight in named if name.startswith("classifier.")]
    decoder = [weight for name, weight in named if not name.startswith("classifier.")]
    return [
        ParameterGroup(decoder),
        ParameterGroup(classifier, schedule.classifier_lr_scale, is_classifier=True),
    ]


class StepLearner(Learner):
    """The student, the teacher, the method and the training frames of one step.

    `previous` is the previous step's model or, at the base step, the untrained one. It becomes the
    student, so it is modified in place.
    """

    def __init__(
        self,
        *,
        previous: SegmentationModel,
        carried: Weights,
        method: type[Method],
        options: Settings,
        step: Step,
        frames: Frames,
        schedule: StepSchedule,
        context: TrainingContext,
    ) -> None:
        super().__init__()
        self._step = step
        self._frames = frames
        self._schedule = schedule
        self._batches = StepBatches(step, frames, schedule, previous.backbone)
        self.sample_count = len(self._batches.rows)
        self.sample_weights = self._batches.sample_weights()
        self.keep_best = schedule.keep == "best"
        # A frozen encoder is loaded when a method first changes its frames, which no graph can do.
        changes_frames = previous.backbone.spec.frozen and method.inputs is not Method.inputs
        self.replayable = method.replayable and not changes_frames
        if previous.backbone.spec.family == "transformers":  # some keep indices on the host
            self.replayable = False
        self._loss_weights = loss_weights(schedule.loss)
        self._added_losses = {
            name: find_loss(name)().to(context.device)
            for name in self._loss_weights
            if name != METHODS_OWN_LOSS
        }
        if any(map(is_class_id, self._added_losses)):  # a user's loss may read values on the host
            self.replayable = False

        videos = frames.video[self._batches.rows]
        self._unlabelled = frames.unlabelled[videos][:, step.channels]  # frames × channels
        # Old classes are background at this step anyway, and distillation must still see them.
        self._unlabelled[:, : step.old_channel_count] = False

        self.student = previous.to(context.device)
        teacher = copy.deepcopy(previous).eval().requires_grad_(False) if step.old else None
        grow_classifier(self.student.head, len(step.channels))
        step_context = StepContext(
            step=step,
            student=self.student,
            teacher=teacher,
            carried={name: value.to(context.device) for name, value in carried.items()},
            frame_count=self.sample_count,
            read=partial(self._batches.read, device=context.device),
            unlabelled=self._unlabelled,
            schedule=schedule,
            training=context,
        )
        self.method = method(options, step_context)
        self.method.prepare()
        self.average = WeightAverage(self.student, schedule.average) if schedule.average else None

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        batch = self._batches.sample(indices, rng)
        if self._unlabelled.any():
            batch["unlabelled"] = torch.from_numpy(self._unlabelled[indices])
        return batch

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        images, labels = self._batches.augmented(batch)
        if type(self.method).inputs is not Method.inputs:
            changed_images, labels = self.method.inputs(images, labels.long())
            self._batches.encode_changed_frames(images, changed_images)
            images = changed_images
        if self._schedule.coarse_loss:
            labels = coarse_labels(labels)
        labels = labels.long()
        size = (labels.shape[1], labels.shape[2])

        teacher = self.method.lesson.teacher
        teacher_output = None
        if teacher is not None and self.method.needs_teacher:
            teacher_output = replace(teacher(images), size=size)
        output = replace(self.student(images), size=size)
        with torch.autocast(images.device.type, enabled=False):
            if "unlabelled" in batch:
                # `coarse_logits` stay unmasked, since some methods square them.
                merged = merge_unlabelled_into_background(output.coarse_logits, batch["unlabelled"])
                output.logits = upsample_logits(merged, output.size)
            method_losses = self.method.losses(output, teacher_output, labels)
            return self._apply_loss_setting(method_losses, output, labels)

    def _apply_loss_setting(
        self, losses: dict[str, Tensor], output: Output, labels: Tensor
    ) -> dict[str, Tensor]:
        """Return a method's losses with its cross-entropy weighted, and the other terms added."""
        losses = dict(losses)
        if METHODS_OWN_LOSS not in self._loss_weights:
            losses.pop(METHODS_OWN_LOSS, None)
        elif METHODS_OWN_LOSS in losses:
            losses[METHODS_OWN_LOSS] = (
                self._loss_weights[METHODS_OWN_LOSS] * losses[METHODS_OWN_LOSS]
            )
        if not self._added_losses:
            return losses
        logits = output.logits
        if self._step.old:  # they are labelled as background, so predicting them is no error
            logits, labels = merge_old_into_background(logits, labels, self._step.old_channel_count)
        for name, loss in self._added_losses.items():
            curve = class_name_of(name)  # MLflow refuses a class id as a metric's name
            losses[curve] = losses.get(curve, 0) + self._loss_weights[name] * loss(logits, labels)
        return losses

    def parameter_groups(self) -> list[ParameterGroup]:
        schedule = self._schedule
        return [
            *layer_wise_groups(
                self.student.backbone, schedule.backbone_lr_scale, schedule.layer_decay
            ),
            *head_parameter_groups(self.student.head, schedule),
            ParameterGroup(list(self.method.parameters())),
        ]

    def after_backward(self) -> None:
        self.method.after_backward()

    def after_update(self) -> None:
        if self.average:
            self.average.update()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self._schedule.freeze_norm:
            freeze_norm_statistics(self.student)
        return self

    def validate(self) -> float:
        """Return the validation mIoU over the classes learned so far."""
        predict = full_model_predictor(self.student, self._frames)
        scores = score_split(predict, self._frames, "val", self._step.channels, base_count=0)
        return scores.metrics["val/miou"]


@dataclass(frozen=True)
class StepResult:
    model: SegmentationModel
    carried: Weights  # the method's tensors for the next step
    curves: Curves


def train_step(learner: StepLearner) -> StepResult:
    step_context = learner.method.lesson
    curves = fit(learner, step_context.schedule, step_context.training)
    if learner.average:
        learner.average.copy_to_model()
    model = learner.method.finish().eval()
    return StepResult(model, learner.method.carry(), curves)
