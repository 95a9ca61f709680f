"""Trains one incremental step, with any method."""

import copy
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from surg.continual.losses import merge_unlabelled_into_background
from surg.continual.method import Method, StepContext
from surg.continual.protocol import Step
from surg.continual.schedule import HeadSchedule, StepSchedule
from surg.continual.scoring import full_model_predictor, score_split
from surg.data.store.frames import Frames
from surg.engine.entry import Curves
from surg.models.build import grow_classifier
from surg.models.deeplab import DeepLab, upsample_logits
from surg.models.weights import Weights
from surg.settings import Settings
from surg.training.augment import flip_frames, sample_warps, warp_frames
from surg.training.learner import Batch, Learner, ParameterGroup, TrainingContext
from surg.training.loop import fit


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
    return [ParameterGroup(decoder), ParameterGroup(classifier, schedule.classifier_lr_scale)]


class StepLearner(Learner):
    """The student, the teacher, the method and the training frames of one step.

    `previous` is the previous step's model or, at the base step, the untrained one. It becomes the
    student, so it is modified in place.
    """

    def __init__(
        self,
        *,
        previous: DeepLab,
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
        self._device = context.device
        self._rows = step.training_rows(frames)
        self.sample_count = len(self._rows)
        self.keep_best = schedule.keep == "best"
        self.replayable = method.replayable
        if schedule.sampling == "balanced":
            present = frames.present[self._rows][:, step.new]  # frames × new classes
            self.sample_weights = (present / present.sum(0)).mean(1)

        videos = frames.video[self._rows]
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
            read=self._read_to_device,
            unlabelled=self._unlabelled,
            schedule=schedule,
            training=context,
        )
        self.method = method(options, step_context)
        self.method.prepare()

    def _read(self, indices: NDArray[np.int64]) -> tuple[Tensor, Tensor]:
        rows = self._rows[indices]
        labels = self._step.training_labels(self._frames.masks(rows))
        return torch.from_numpy(self._frames.images(rows)), torch.from_numpy(labels)

    def _read_to_device(self, indices: NDArray[np.int64]) -> tuple[Tensor, Tensor]:
        images, labels = self._read(indices)
        return images.to(self._device), labels.to(self._device).long()

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        """Return frames with random augmentations, which `losses` applies on the device."""
        images, labels = self._read(indices)
        flipped = self._schedule.flip & (rng.random(len(indices)) < 0.5)
        batch = {"images": images, "labels": labels, "flipped": torch.from_numpy(flipped)}
        if self._schedule.warp:
            batch["warps"] = sample_warps(len(indices), self._frames.size, self._schedule.warp, rng)
        if self._unlabelled.any():
            batch["unlabelled"] = torch.from_numpy(self._unlabelled[indices])
        return batch

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        images, labels = flip_frames(batch["images"], batch["labels"], batch["flipped"])
        if "warps" in batch:
            images, labels = warp_frames(images, labels, batch["warps"])
        images, labels = self.method.inputs(images, labels.long())

        teacher = self.method.lesson.teacher
        teacher_output = None
        if teacher is not None and self.method.needs_teacher:
            teacher_output = teacher(images)
        output = self.student(images)
        with torch.autocast(images.device.type, enabled=False):
            if "unlabelled" in batch:
                # `coarse_logits` stay unmasked, since some methods square them.
                merged = merge_unlabelled_into_background(output.coarse_logits, batch["unlabelled"])
                output.logits = upsample_logits(merged, output.size)
            return self.method.losses(output, teacher_output, labels)

    def parameter_groups(self) -> list[ParameterGroup]:
        backbone = list(self.student.backbone.parameters())
        return [
            ParameterGroup(backbone, self._schedule.backbone_lr_scale),
            *head_parameter_groups(self.student.head, self._schedule),
            ParameterGroup(list(self.method.parameters())),
        ]

    def after_backward(self) -> None:
        self.method.after_backward()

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
    model: DeepLab
    carried: Weights  # the method's tensors for the next step
    curves: Curves


def train_step(learner: StepLearner) -> StepResult:
    step_context = learner.method.lesson
    curves = fit(learner, step_context.schedule, step_context.training)
    model = learner.method.finish().eval()
    return StepResult(model, learner.method.carry(), curves)
