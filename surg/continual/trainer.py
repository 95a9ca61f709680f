"""Training one step of the protocol, with any method."""

import copy
from dataclasses import dataclass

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
from surg.models.deeplab import DeepLab, upsample
from surg.models.weights import Weights
from surg.settings import Settings
from surg.training.augment import draw_warps, warp_frames
from surg.training.learner import Batch, Learner, ParameterGroup, TrainingContext
from surg.training.loop import fit


def freeze_norm_statistics(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eval()


def head_groups(head: nn.Module, schedule: HeadSchedule) -> list[ParameterGroup]:
    named = list(head.named_parameters())
    classifier = [weight for name, weight in named if name.startswith("classifier.")]
    decoder = [weight for name, weight in named if not name.startswith("classifier.")]
    return [ParameterGroup(decoder), ParameterGroup(classifier, schedule.classifier_lr_scale)]


class StepLearner(Learner):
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
        session: TrainingContext,
    ) -> None:
        """At the base step, `previous` is the untrained model."""
        super().__init__()
        self._step, self._frames, self._schedule, self._session = step, frames, schedule, session
        self._rows = step.training_rows(frames)
        self.sample_count = len(self._rows)
        self.keep_best = schedule.keep == "best"
        self.replayable = method.replayable
        if schedule.sampling == "balanced":
            shown = frames.present[self._rows][:, step.new]
            self.sample_weights = (shown / shown.sum(0)).mean(1)
        # Old classes are background at this step anyway, and distillation must still see them.
        self._unlabelled = frames.unlabelled[frames.video[self._rows]][:, step.channels]
        self._unlabelled[:, : step.old_channel_count] = False
        self.student = previous.to(session.device)
        teacher = copy.deepcopy(previous).eval().requires_grad_(False) if step.old else None
        grow_classifier(self.student.head, len(step.channels))
        lesson = StepContext(
            step=step,
            student=self.student,
            teacher=teacher,
            carried={name: value.to(session.device) for name, value in carried.items()},
            frame_count=self.sample_count,
            read=self._read_to_device,
            unlabelled=self._unlabelled,
            schedule=schedule,
            session=session,
        )
        self.method = method(options, lesson)
        self.method.prepare()

    def _read(self, indices: NDArray[np.int64]) -> tuple[Tensor, Tensor]:
        rows = self._rows[indices]
        labels = self._step.training_labels(self._frames.masks(rows))
        return torch.from_numpy(self._frames.images(rows)), torch.from_numpy(labels)

    def _read_to_device(self, indices: NDArray[np.int64]) -> tuple[Tensor, Tensor]:
        images, labels = self._read(indices)
        return images.to(self._session.device), labels.to(self._session.device).long()

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        images, labels = self._read(indices)
        mirrored = self._schedule.flip & (rng.random(len(indices)) < 0.5)
        batch = {"images": images, "labels": labels, "mirrored": torch.from_numpy(mirrored)}
        if self._schedule.warp:
            batch["warps"] = draw_warps(len(indices), self._frames.size, self._schedule.warp, rng)
        if self._unlabelled.any():
            batch["unlabelled"] = torch.from_numpy(self._unlabelled[indices])
        return batch

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        mirrored = batch["mirrored"][:, None, None]
        images = torch.where(mirrored[..., None], batch["images"].flip(2), batch["images"])
        labels = torch.where(mirrored, batch["labels"].flip(2), batch["labels"]).long()
        if "warps" in batch:
            images, labels = warp_frames(images, labels, batch["warps"])
        images, labels = self.method.inputs(images, labels)
        teacher = self.method.lesson.teacher
        taught = teacher(images) if teacher is not None and self.method.needs_teacher else None
        output = self.student(images)
        with torch.autocast(images.device.type, enabled=False):
            if "unlabelled" in batch:
                # `coarse_logits` stay as they are, since some methods square them.
                excused = merge_unlabelled_into_background(
                    output.coarse_logits, batch["unlabelled"]
                )
                output.logits = upsample(excused.contiguous(), output.size)
            return self.method.losses(output, taught, labels)

    def parameter_groups(self) -> list[ParameterGroup]:
        backbone = list(self.student.backbone.parameters())
        return [
            ParameterGroup(backbone, self._schedule.backbone_lr_scale),
            *head_groups(self.student.head, self._schedule),
            ParameterGroup(list(self.method.parameters())),
        ]

    def after_backward(self) -> None:
        self.method.after_backward()

    def train(self, mode: bool = True) -> "StepLearner":
        super().train(mode)
        if self._schedule.freeze_norm:
            freeze_norm_statistics(self.student)
        return self

    def validate(self) -> float:
        predict = full_model_predictor(self.student, self._frames)
        return score_split(predict, self._frames, "val", self._step.channels, 0).metrics["val/miou"]


@dataclass(frozen=True)
class Learned:
    model: DeepLab
    carried: Weights
    curves: Curves


def train_step(learner: StepLearner) -> Learned:
    lesson = learner.method.lesson
    curves = fit(learner, lesson.schedule, lesson.session)
    return Learned(learner.method.finish().eval(), learner.method.carry(), curves)
